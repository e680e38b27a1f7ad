"""What the supervisor tells a child when it starts it."""

from typing import Literal

import msgspec


class Options(msgspec.Struct, frozen=True):
    until_idle: bool = False
    log_level: str = "info"
    json_logs: bool = False


class Order(msgspec.Struct, frozen=True):
    task: Literal["pipeline", "command", "try handlers"]
    #: A pipeline's name, a command's arguments, or the pipelines whose handlers to try.
    arguments: list[str]
    config_path: str
    #: Not read again from the file, which may have been edited since it was found valid.
    config_text: bytes
    options: Options
    #: When the supervisor started: what "now" means to `--until-idle`.
    started_at: float
    parent: int
    #: The descriptor for a pipeline's reports, one line of JSON each.
    reports: int
