"""Adds `adpipe history` and the routes. Every command loads this, so imports wait until needed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from adpipe.plugin import hookimpl

if TYPE_CHECKING:
    import click
    from starlette.routing import BaseRoute

    from adpipe.runtime import Config


@hookimpl
def adpipe_commands() -> Iterable[click.Command]:
    from adpipe_history.command import history

    return [history]


@hookimpl
def adpipe_routes(config: Config) -> Iterable[BaseRoute]:
    sinks = (sink for pipeline in config.pipelines.values() for sink in pipeline.sinks.values())
    if not any(sink.type == "history" for sink in sinks):
        return []
    from adpipe_history.routes import HistoryRoutes

    return HistoryRoutes(config).routes()
