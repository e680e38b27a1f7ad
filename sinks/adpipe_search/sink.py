"""The part of a search sink that no engine changes.

- Each document carries a stamp, "pipeline/topic", so a truncate, a repair or a rebuild can tell
  its own documents from those of others in the same index.
- A request holds at most one change for each id, and `write` returns only when all are applied.
  So requests can be split and retried in any order without reordering a key's history.
- Methods take an index by the name in the config; `place` gives the name that a shadow uses.
"""

import logging
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import httpx
import msgspec

from adpipe import Message
from adpipe.http_client import Busy, HttpClient, excerpt
from adpipe.plugin import (
    AdpipeError,
    CopySink,
    Finding,
    Holding,
    Patterns,
    Record,
    Rejection,
    SinkContext,
    Topics,
    retrying,
)
from adpipe_search.ids import Ids, Unplaceable
from adpipe_search.routing import Route, Router
from adpipe_search.settings import IndexSettings, SearchSettings

SettingsT = TypeVar("SettingsT", bound=SearchSettings)
STAMP = "_adpipe"
#: Stands between an index's name and a build's, in the names of indexes that adpipe makes.
INFIX = "-adpipe-"
_RESERVED = ("_id", STAMP)

log = logging.getLogger(__name__)


class Change(NamedTuple):
    id: str
    #: The document as JSON; None deletes it.
    document: bytes | None
    seq: int
    message: Message | None = None
    #: The change to the same id that this one makes needless, unless it is refused.
    earlier: "Change | None" = None


#: A change that the engine will never take, and the engine's reason.
Refusal = tuple[Change, str]


class TooLarge(Exception):
    """The engine, or a proxy before it, refused a request for its size."""


class _Parts(msgspec.Struct, gc=False):
    key: Any
    data: msgspec.Raw


_read_json = msgspec.json.decode
_read_parts = msgspec.json.Decoder(_Parts).decode
_read_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class SearchSink(CopySink[SettingsT]):
    engine: ClassVar[str]
    ids: ClassVar[Ids]

    def __init__(self, settings: SettingsT, context: SinkContext) -> None:
        super().__init__(settings, context)
        #: The build that this sink is the shadow of, if it is one.
        self.build: str | None = None
        self._router = Router(self.indexes, self.ids, self.index_name)
        self._routes: dict[str, list[Route]] = {}
        self._first_topics: dict[str, str] = {}
        self._keyless: set[str] = set()
        self._http: HttpClient | None = None

    @property
    @abstractmethod
    def indexes(self) -> Mapping[str, IndexSettings]: ...

    @staticmethod
    @abstractmethod
    def index_name(topic: str) -> str:
        """`topic`, with what the engine forbids in a name replaced."""

    @abstractmethod
    def connect(self) -> HttpClient: ...

    @abstractmethod
    def ensure(self, index: str) -> None:
        """Make the index if it is missing. Called before each write to it."""

    @abstractmethod
    def added_fields(self, topic: str, id: str) -> bytes:
        """The JSON members that adpipe adds to a document."""

    @abstractmethod
    def send(self, index: str, changes: list[Change]) -> tuple[list[Refusal], list[Change]]:
        """Apply `changes`. Returns those refused, and those that the engine was too busy for."""

    @abstractmethod
    def clear(self, index: str, stamp: str, seq: int) -> None:
        """Delete the documents that have this stamp."""

    @abstractmethod
    def stamped_indexes(self) -> Iterable[str]:
        """Every name under which the engine may hold stamped documents."""

    @abstractmethod
    def stamps(self, index: str, *, sample: bool = False) -> set[str]:
        """The stamps in an index; with `sample`, those that are quickly found."""

    @abstractmethod
    def documents(self, index: str) -> Iterator[tuple[str, str | None, Any]]:
        """The id, stamp and content of each document, as `CopySink.records` promises."""

    def open(self) -> None:
        self.call("GET", "/")
        for index in self.indexes:
            self.ensure(index)

    def close(self) -> None:
        if self._http:
            self._http.close()
            self._http = None

    def call(self, method: str, path: str, *, allow: int = 0, **options: Any) -> httpx.Response:
        """A successful answer, or one with the status `allow`."""
        self._http = self._http or self.connect()
        response = self._http.request(method, path, **options)
        if response.is_success or response.status_code == allow:
            return response
        if response.status_code == 413:
            raise TooLarge(excerpt(response))
        cure = "Check the sink's `url`, and what it has under `indexes`."
        if response.status_code in (401, 403):
            cure = "Check the sink's credentials, and what they are allowed to do."
        raise AdpipeError(
            f"{self.engine} at {self._http.server} refused {method} {path}: {excerpt(response)}",
            cure,
        )

    def fetch(self, method: str, path: str, **options: Any) -> Any:
        """The JSON of a successful answer; None for 404."""
        response = self.call(method, path, allow=404, **options)
        try:
            return msgspec.json.decode(response.content) if response.is_success else None
        except msgspec.DecodeError:
            raise AdpipeError(
                f"The answer to {method} {path} is not JSON: {excerpt(response)}",
                f"Check that the sink's `url` is that of {self.engine}.",
            ) from None

    def place(self, index: str) -> str:
        return f"{index}{INFIX}{self.build}" if self.build else index

    def _index_at(self, place: str) -> str:
        return place.removesuffix(self.place(""))

    def stamp(self, topic: str) -> str:
        return f"{self.context.pipeline}/{topic}"

    def write(self, messages: Sequence[Message]) -> list[Rejection]:
        rejected: dict[int, Rejection] = {}
        pending: dict[str, dict[str, Change]] = {}
        for message in messages:
            if message.op not in ("write", "update", "delete", "truncate"):
                continue
            if message.op != "truncate" and message.key is None:
                self._warn_keyless(message.topic)
                continue
            routes = self._routes.get(message.topic) or self._claim(message.topic)
            if message.op == "truncate":
                self._flush(pending, rejected)
                for route in routes:
                    self.ensure(route.name)
                    self.clear(route.name, self.stamp(message.topic), message.seq)
                continue
            try:
                for index, document_id, document in self._placed(message, routes):
                    changes = pending.setdefault(index, {})
                    earlier = changes.get(document_id)
                    changes[document_id] = Change(
                        document_id, document, message.seq, message, earlier
                    )
            except Unplaceable as error:
                rejected[id(message)] = Rejection(message, str(error))
        self._flush(pending, rejected)
        return sorted(rejected.values(), key=lambda rejection: rejection.message.seq)

    def _warn_keyless(self, topic: str) -> None:
        if topic not in self._keyless:
            self._keyless.add(topic)
            log.warning("%s has no key, so the sink %s leaves it out.", topic, self.context.name)

    def _claim(self, topic: str) -> list[Route]:
        """The routes of a topic, unless its name alone would mix it up with another topic."""
        routes = self._router.routes(topic)
        for index, _ in routes:
            first = self._first_topics.setdefault(index, topic)
            stamps = self.stamps(index, sample=True) | {self.stamp(first)}
            for other in self._own_topics(stamps) - {topic}:
                listed = [self._router.keeps_topics_apart(index, name) for name in (topic, other)]
                if not all(listed) and index in self._indexes_of([other]):
                    raise AdpipeError(
                        f"The topics {other} and {topic} would share the index {index}, and "
                        "overwrite each other's documents.",
                        f"Give each its own index under `indexes` of the sink {self.context.name}.",
                    )
        self._routes[topic] = routes
        return routes

    def _own_topics(self, stamps: Iterable[str]) -> set[str]:
        ours = self.stamp("")
        taken = Patterns(self.settings.topics or ["*"])
        topics = {stamp.removeprefix(ours) for stamp in stamps if stamp.startswith(ours)}
        return {topic for topic in topics if topic in taken}

    def _indexes_of(self, topics: Iterable[str]) -> set[str]:
        return {route.name for topic in topics for route in self._router.routes(topic)}

    def indexes_for(self, topics: Topics) -> list[str]:
        return sorted(self._indexes_of(topics) | self.indexes.keys())

    def _placed(self, message: Message, routes: list[Route]) -> list[tuple[str, str, bytes | None]]:
        parts = _read_parts(message.body)
        if message.op == "delete":
            return [(index, make_id(parts.key), None) for index, make_id in routes]
        data = bytes(parts.data)
        if not data.startswith(b"{"):
            raise Unplaceable("its data is not a mapping, so it cannot be a document")
        if b'"_id"' in data or b'"_adpipe"' in data:
            fields = _read_fields(data)
            data = msgspec.json.encode({n: v for n, v in fields.items() if n not in _RESERVED})
        start = data[:-1] + b"," if len(data) > 2 else b"{"
        placed: list[tuple[str, str, bytes | None]] = []
        for index, make_id in routes:
            document_id = make_id(parts.key)
            document = b"%b%b}" % (start, self.added_fields(message.topic, document_id))
            placed.append((index, document_id, document))
        return placed

    def _flush(self, pending: dict[str, dict[str, Change]], rejected: dict[int, Rejection]) -> None:
        for index, by_id in pending.items():
            self.ensure(index)
            changes = list(by_id.values())
            while changes:
                refusals = self.deliver(index, changes)
                for change, reason in refusals:
                    assert change.message is not None
                    why = f"{self.engine} refused the document {change.id} of {index}: {reason}"
                    rejected[id(change.message)] = Rejection(change.message, why)
                changes = [change.earlier for change, _ in refusals if change.earlier]
        pending.clear()

    def deliver(self, index: str, changes: list[Change]) -> list[Refusal]:
        """Apply changes to distinct ids, in requests that shrink while the engine is busy."""
        refusals: list[Refusal] = []
        requests = list(_bounded(changes, self.settings.batch_bytes))
        waited = False

        def send_next() -> None:
            nonlocal waited
            self.context.check_lease()
            request = requests.pop()
            try:
                refused, busy = self.send(index, request)
                refusals.extend(refused)
                if busy:
                    request = busy
                    raise Busy(f"{self.engine} is too busy for {len(busy)} documents of {index}.")
            except TooLarge as error:
                if len(request) == 1:
                    refusals.append((request[0], str(error)))
                else:
                    requests.extend(halves(request))
            except Busy as error:
                requests.extend(halves(request))
                self.context.report(str(error))
                waited = True
                raise

        while requests:
            retrying(on=_is_throttle, stop=self.context.closing)(send_next)
        if waited:
            self.context.report(None)
        return refusals

    def delete(self, index: str, ids: Iterable[str], seq: int) -> None:
        for change, reason in self.deliver(index, [Change(one, None, seq) for one in ids]):
            raise AdpipeError(f"{self.engine} refused to delete {change.id} of {index}: {reason}")

    def layout(self) -> Any:
        # Not the engine's own settings: changing those is what a rebuild is for.
        routes = {name: (index.topics, index.id) for name, index in self.indexes.items()}
        return self.settings.url, self.settings.topics, routes

    def expected(self, message: Message) -> list[Record]:
        if message.op not in ("write", "update", "delete") or message.key is None:
            return []
        routes = self._routes.get(message.topic) or self._claim(message.topic)
        try:
            placed = self._placed(message, routes)
        except Unplaceable:
            return []
        pipeline, topic, key = self.context.pipeline, message.topic, _read_parts(message.body).key
        return [
            Record(self.place(index), id, _read_json(document or b"null"), pipeline, topic, key)
            for index, id, document in placed
        ]

    def holdings(self) -> Iterator[Holding]:
        names = {self._index_at(place) for place in self.stamped_indexes()}
        for index in sorted(names | self.indexes.keys()):
            if index in self.indexes or index in self._indexes_of(self._sampled_topics(index)):
                for stamp in sorted(self.stamps(index)):
                    pipeline, _, topic = stamp.partition("/")
                    yield Holding(self.place(index), pipeline, topic)

    def _sampled_topics(self, index: str) -> set[str]:
        return self._own_topics(self.stamps(index, sample=True))

    def records(self, topics: Topics) -> Iterator[Record]:
        for index in self.indexes_for(topics):
            place = self.place(index)
            for id, stamp, content in self.documents(index):
                pipeline, _, topic = (stamp or "").partition("/")
                yield Record(place, id, content, pipeline or None, topic or None)

    def remove(self, records: Sequence[Record], seq: int) -> None:
        for place in {record.place for record in records}:
            index = self._index_at(place)
            self.ensure(index)
            self.delete(index, {record.id for record in records if record.place == place}, seq)

    def shadow(self, build: str) -> Self:
        shadow = type(self)(self.settings, self.context)
        shadow.build = build
        return shadow

    def drift(self, index: str, wanted: Any, actual: Any) -> Iterator[Finding]:
        """A warning if the index lacks something that the config asks for."""
        if lacking := list(_lacking(wanted, actual)):
            yield Finding(
                "warning",
                f"The index {index} differs from the config in {', '.join(lacking)}.",
                f"adpipe rebuild {self.context.name}",
            )

    def note_lost(self, index: str) -> None:
        """An index that this sink has written to is gone."""
        if self.build:
            raise AdpipeError(
                f"The index {self.place(index)} was deleted while it was being built.",
                "Run the rebuild again.",
            )
        log.warning(
            "The index %s was deleted, and is made again empty. Run `adpipe rebuild %s`.",
            *(index, self.context.name),
        )


def halves(changes: list[Change]) -> list[list[Change]]:
    middle = len(changes) // 2
    return [half for half in (changes[middle:], changes[:middle]) if half]


def _bounded(changes: list[Change], limit: int) -> Iterator[list[Change]]:
    start = size = 0
    for position, change in enumerate(changes):
        weight = len(change.document or b"") + len(change.id) + 100  # with its bulk action
        if size and size + weight > limit:
            yield changes[start:position]
            start, size = position, 0
        size += weight
    if size:
        yield changes[start:]


def _is_throttle(error: BaseException) -> bool:
    return isinstance(error, Busy) and error.status == 429


def _lacking(wanted: Any, actual: Any, *path: str) -> Iterator[str]:
    if isinstance(wanted, dict) and isinstance(actual, dict):
        for name, value in wanted.items():
            yield from _lacking(value, actual.get(name), *path, name)
    elif wanted is None or (actual is None and not isinstance(wanted, dict)):
        return  # engines leave out values that are the default
    elif str(wanted).lower() != str(actual).lower():  # and report some others as text
        yield ".".join(path)
