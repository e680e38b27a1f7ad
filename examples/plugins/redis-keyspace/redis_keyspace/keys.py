"""Redis keys as rows: how to connect, read some, and scan them all."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from adpipe.plugin import (
    AdpipeError,
    Chunk,
    Cursor,
    Match,
    Position,
    Row,
    Scanner,
    Secret,
    SourceSettings,
    Table,
    Unavailable,
    Url,
)


class KeyspaceSettings(SourceSettings, frozen=True, kw_only=True):
    url: Url
    password: Secret | None = None
    #: Only keys that start with this.
    prefix: str = ""
    table: str = "redis"

    @property
    def pattern(self) -> str:
        return re.sub(r"([\\*?\[\]])", r"\\\1", self.prefix) + "*"

    @property
    def schema(self) -> Table:
        return Table(self.table, ("key",))


def connect(settings: KeyspaceSettings) -> Any:
    # A client that reconnected by itself would hide the notifications that were lost meanwhile.
    return redis.Redis.from_url(
        settings.url, password=settings.password, decode_responses=True, protocol=2,
        socket_timeout=10, retry=Retry(NoBackoff(), 0),
    )  # fmt: skip


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (redis.AuthenticationError, redis.ResponseError) as error:
        raise AdpipeError(f"Redis refused: {error}", "Check `url` and `password`.") from error
    except redis.RedisError as error:
        raise Unavailable(f"Redis cannot be reached: {error}") from error
    except UnicodeDecodeError as error:
        raise AdpipeError("A key or value is not UTF-8.", "Narrow `prefix`.") from error


def read_rows(client: Any, keys: Sequence[str]) -> list[Row]:
    """The keys that now hold strings. Redis answers null for any other."""
    values = client.mget(keys) if keys else []
    pairs = zip(keys, values, strict=True)
    return [{"key": key, "value": value} for key, value in pairs if value is not None]


class KeyScanner(Scanner):
    """A cursor is Redis's own, and the keys that it gave beyond the limit."""

    def __init__(self, settings: KeyspaceSettings) -> None:
        self._settings = settings
        self._client = connect(settings)

    def tables(self) -> list[Table]:
        return [self._settings.schema]

    def barrier(self, position: Position) -> None:
        """Nothing to wait for: Redis makes a change before it tells of it."""

    def scan(
        self,
        table: str,
        *,
        limit: int,
        after: Cursor | None = None,
        until: Cursor | None = None,  # never given, since this scanner does not `split`
        match: Match | None = None,
    ) -> Chunk:
        if table != self._settings.table or (match and list(match.columns) != ["key"]):
            raise AdpipeError(f"Only {self._settings.table} can be read, and only by `key`.")
        place, keys = after or (0, [key for (key,) in match.values] if match else [])
        with explained():
            if not keys and not match:
                place, keys = self._client.scan(place, self._settings.pattern, limit)
            rows = read_rows(self._client, keys[:limit])
        following = [place, keys[limit:]] if place or keys[limit:] else None
        return Chunk(self._settings.schema, rows, following)

    def close(self) -> None:
        self._client.close()
