"""A position is a resume token, or a cluster time where no token is known yet."""

import re
from datetime import UTC, datetime
from typing import Any

from bson import Timestamp

from adpipe.plugin import AdpipeError, Position

FORMAT = 1
# Every version of the token starts with a type byte and the cluster time.
_TOKEN = re.compile(r"82(?:[0-9A-F]{2}){9,}")


def after(token: str) -> Position:
    return {"format": FORMAT, "token": token}


def starting_at(time: Timestamp) -> Position:
    return {"format": FORMAT, "time": [time.time, time.inc]}


def is_token(text: str) -> bool:
    return _TOKEN.fullmatch(text) is not None


def token_time(token: str) -> Timestamp:
    return Timestamp(int(token[2:10], 16), int(token[10:18], 16))


def cluster_time(position: Position) -> Timestamp:
    match position:
        case {"format": int(format)} if format > FORMAT:
            raise AdpipeError("The checkpoint is from a newer adpipe.", "Upgrade adpipe.")
        case {"token": str(token)} if is_token(token):
            return token_time(token)
        case {"time": [int(seconds), int(ordinal)]}:
            return Timestamp(seconds, ordinal)
    raise AdpipeError(
        "The checkpoint is not that of a MongoDB source.",
        "Give the pipeline a new name, or choose a place with `adpipe position set`.",
    )


def stream_options(position: Position) -> dict[str, Any]:
    time = cluster_time(position)
    if "token" in position:
        return {"startAfter": {"_data": position["token"]}}  # resumeAfter cannot pass an invalidate
    return {"startAtOperationTime": time}


def spell(time: Timestamp) -> str:
    return f"{datetime.fromtimestamp(time.time, UTC):%F %T} UTC ({time.time}:{time.inc})"
