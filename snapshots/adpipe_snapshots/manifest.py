"""The documents in a folder of baselines. `docs/schemas/manifest.json` is their public form."""

import re
import secrets
from datetime import UTC, datetime
from typing import Annotated, Any, Final, TypeVar

import msgspec

from adpipe.plugin import AdpipeError, Position, Table

FORMAT: Final = 1
ID = re.compile(r"\d{8}T\d{12}Z-[0-9a-f]{6}")
TAKE_ANOTHER = "Take a new baseline with `adpipe baseline create`."

T = TypeVar("T")
BaselineId = Annotated[str, msgspec.Meta(pattern=rf"\A{ID.pattern}\Z")]


class Damaged(AdpipeError):
    """A baseline's files are missing, or are not what its manifest says."""


class Superseded(AdpipeError):
    """Rows changed without messages after the baseline began, so no increments complete it."""


class Part(msgspec.Struct, frozen=True):
    """One zstd frame of JSON Lines: messages of one topic, from rows of one shape."""

    file: Annotated[str, msgspec.Meta(pattern=r"\A\w[\w.-]*\Z")]
    topic: str
    table: str
    #: An index into the manifest's `schemas`.
    schema: int
    rows: int
    bytes: int
    sha256: str


class Stream(msgspec.Struct, frozen=True):
    """Where a sink's replayable stream holds the baseline's marker."""

    sink: str
    type: str
    #: The sink's filter: its stream has the increments of these topics only.
    topics: list[str] | None
    mark: dict[str, Any]


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    pipeline: str
    id: BaselineId
    seq: int
    started_at: datetime
    created_at: datetime
    source: str
    position: Position
    position_after: Position | None
    handlers: dict[str, str]
    streams: list[Stream]
    tables: list[str]
    left_out: dict[str, str]
    #: The messages in all parts.
    rows: int
    schemas: list[Table]
    parts: list[Part]

    @property
    def bytes(self) -> int:
        return sum(part.bytes for part in self.parts)


class Latest(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    id: BaselineId
    #: Of the manifest's file.
    sha256: str


class Notice(msgspec.Struct, frozen=True, kw_only=True):
    """Every baseline whose `seq` is at most this one is superseded."""

    format: int = FORMAT
    seq: int
    reason: str


class _Versioned(msgspec.Struct):
    format: int = FORMAT


def new_id() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}Z-{secrets.token_hex(3)}"


def parse(text: bytes, kind: type[T], where: str) -> T:
    try:
        if (found := msgspec.json.decode(text, type=_Versioned).format) > FORMAT:
            raise AdpipeError(
                f"{where} has format {found}, and this adpipe reads up to {FORMAT}.",
                "Upgrade adpipe.",
            )
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Damaged(f"{where} is damaged: {error}.", TAKE_ANOTHER) from None
