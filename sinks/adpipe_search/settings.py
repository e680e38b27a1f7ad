"""The settings that both engines take."""

from typing import Any

from adpipe.plugin import Duration, Secret, Settings, SinkSettings, Size, Tls, Url
from adpipe_search.ids import parse_template


class IndexSettings(Settings, frozen=True, kw_only=True):
    #: By default, the topic whose own index would have this name.
    topics: list[str] | None = None
    #: A column of the key, or a template such as "{topic}-{id}".
    id: str | None = None
    #: The engine's own settings, applied when the index is made.
    settings: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.id is not None:
            parse_template(self.id)
        if self.topics == []:
            raise ValueError("`topics` is empty, so the index would get nothing")


class SearchSettings(SinkSettings, frozen=True, kw_only=True):
    url: Url
    api_key: Secret | None = None
    tls: Tls | None = None
    timeout: Duration = 60
    #: The most bytes of documents in one request; a larger document goes alone.
    batch_bytes: Size = 5 * 2**20

    def __post_init__(self) -> None:
        if "?" in self.url or "#" in self.url:
            raise ValueError("`url` names the server, and takes no ? or #")
        if self.timeout <= 0:
            raise ValueError("`timeout` must be above zero")
