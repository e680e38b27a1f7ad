import click


@click.command()
def init() -> None:
    """Write a project from a live schema."""
    raise NotImplementedError
