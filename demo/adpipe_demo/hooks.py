"""Adds the `demo` command."""

import click

from adpipe.plugin import hookimpl


@click.command()
@click.option("--check", is_flag=True, help="Run without pauses, as a test of this installation.")
@click.option("--keep", is_flag=True, help="At the end, keep it all running for you to try.")
def demo(check: bool, keep: bool) -> None:
    """Start real MySQL and RabbitMQ, and show the whole job.

    Needs no Docker and no root. The servers are downloaded from conda-forge once, into your
    cache, and listen on loopback only. Everything else is removed at the end.
    """
    if check and keep:
        raise click.UsageError("--check runs unattended, so it cannot go with --keep.")
    from adpipe_demo.tour import run

    run(paced=not check, keep=keep)


@hookimpl
def adpipe_commands() -> list[click.Command]:
    return [demo]
