"""Which indexes a topic goes to, and under which ids."""

import glob
from collections.abc import Callable, Mapping
from typing import NamedTuple

from adpipe.plugin import Patterns
from adpipe_search.ids import Ids, Key
from adpipe_search.settings import IndexSettings


class Route(NamedTuple):
    name: str
    make_id: Callable[[Key], str]


class Router:
    def __init__(
        self, indexes: Mapping[str, IndexSettings], ids: Ids, index_name: Callable[[str], str]
    ) -> None:
        self._indexes = indexes
        self._ids = ids
        self._index_name = index_name

    def routes(self, topic: str) -> list[Route]:
        """Every listed index that takes `topic`, or else an index of its own."""
        own = self._index_name(topic)
        routes = [
            Route(name, self._id_maker(index, topic))
            for name, index in self._indexes.items()
            if (topic in Patterns(index.topics) if index.topics else name == own)
        ]
        return routes or [Route(own, self._ids.of_key)]

    def _id_maker(self, index: IndexSettings, topic: str) -> Callable[[Key], str]:
        if index.id is not None:
            return self._ids.from_template(index.id, topic)
        return self._ids.with_topic(topic) if _takes_several(index) else self._ids.of_key

    def keeps_topics_apart(self, name: str, topic: str) -> bool:
        """Whether the config sends `topic` to this index, rather than the likeness of names."""
        index = self._indexes.get(name)
        return index is not None and topic in Patterns(index.topics or ())


def _takes_several(index: IndexSettings) -> bool:
    topics = index.topics or []
    return len(topics) > 1 or any(glob.has_magic(name) or name[:1] == "!" for name in topics)
