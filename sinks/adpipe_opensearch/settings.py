"""The settings of the OpenSearch sink."""

import re
from typing import Any
from urllib.parse import urlsplit

from adpipe.plugin import Secret
from adpipe_search.settings import IndexSettings, SearchSettings

_LONGEST_NAME = 220  # bytes, of 255; the rest is for the names of its builds


def index_name(topic: str) -> str:
    name = re.sub(r'[\\/*?"<>|,#:\s\x00-\x1f]', "_", topic.lower())
    name = name if name[:1] not in "_-+." else f"topic_{name}"
    return name.encode()[:_LONGEST_NAME].decode(errors="ignore")


class OpenSearchIndex(IndexSettings, frozen=True, kw_only=True):
    mappings: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if "mappings" in (self.settings or ()):
            raise ValueError("`mappings` belongs beside `settings`, not inside it")
        if not isinstance((self.mappings or {}).get("properties", {}), dict):
            raise ValueError("`properties` must give a mapping for each field's name")


class OpenSearchSettings(SearchSettings, frozen=True, kw_only=True):
    user: str | None = None
    password: Secret | None = None
    indexes: dict[str, OpenSearchIndex] = {}
    #: Switch off refresh while the pipeline is not live.
    pause_refresh: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.indexes:
            if name != (legal := index_name(name)):
                raise ValueError(f"OpenSearch allows no index `{name}`; try `{legal}`")
        if self.password and self.api_key:
            raise ValueError("give either `password` or `api_key`")
        if self.password and not (self.user or urlsplit(self.url).username):
            raise ValueError("`password` needs a `user`")
