from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from adpipe.cli.shared import (
    chosen_place,
    config_option,
    json_option,
    pipeline_argument,
    place_options,
    print_json,
    say,
)

if TYPE_CHECKING:
    from adpipe.config import Config


@click.group()
def position() -> None:
    """Show or move a pipeline's checkpoint."""


@position.command()
@pipeline_argument
@config_option
@json_option
def show(pipeline: str | None, config: "Config", as_json: bool) -> None:
    """Print the checkpoint."""
    from adpipe.state import State

    chosen = config.pipeline(pipeline)
    with State(config) as state:
        stored = state.pipeline(chosen.name).record().position
    if as_json:
        print_json(stored)
    else:
        say(chosen.make_source().describe(stored) if stored else "No checkpoint yet.")


@position.command("set")
@pipeline_argument
@config_option
@place_options
@json_option
def set_(pipeline: str | None, config: "Config", as_json: bool, **place: Any) -> None:
    """Rewind to resend changes, or skip ahead, which marks the tables stale."""
    from adpipe.runtime import run_job

    start = chosen_place(**place)
    if start is None:
        raise click.UsageError("Name a place, such as --earliest, --now, --time or --gtid.")
    with closing(config.pipeline(pipeline).make_source()) as source:
        found = source.locate(start)
    run_job(config, pipeline, "set position", found)
    if as_json:
        print_json(found)
    else:
        say(f"The position is now {source.describe(found)}")
