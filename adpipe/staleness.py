"""Why a table's copy in a sink may differ from the source, and what mends it."""

import shlex
from typing import Literal, NamedTuple

Cause = Literal["source", "truncate", "dead letter", "undelivered", "position", "handler"]


class Staleness(NamedTuple):
    table: str
    cause: Cause
    reason: str
    #: A copy may hold rows that the source no longer has, which no backfill would remove.
    vanished: bool


def cure(staleness: Staleness, sink: str, keeps_copy: bool) -> str:
    """What to do about it; `keeps_copy` says that the sink supports `verify` and `rebuild`."""
    table = shlex.quote(staleness.table)
    if staleness.cause == "dead letter":
        return "Mend the cause, then run `adpipe dead-letters retry`."
    if keeps_copy:
        return f"Run `adpipe verify {sink} --repair` or `adpipe rebuild {sink}`."
    if staleness.vanished:
        return (
            f"Rows may be gone too: have consumers recover from a new baseline, then run "
            f"`adpipe stale clear {table}`."
        )
    return f"Run `adpipe backfill {table}`."
