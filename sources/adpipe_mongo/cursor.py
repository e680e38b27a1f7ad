"""A change stream, read a server batch at a time.

The driver's own `watch` hands out one event at a time and hides where a batch ends, which is both
slower and no help in telling when to stop waiting. So the commands are sent here.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pymongo
from bson import Int64
from pymongo.errors import PyMongoError
from pymongo.server_description import ServerDescription

from adpipe.plugin import Position, Row
from adpipe_mongo import position as positions
from adpipe_mongo.connection import CODEC, connect
from adpipe_mongo.settings import MongoSettings

_ROW_OPERATIONS = ["insert", "update", "replace", "delete"]
_BATCH_SIZE = 2000
_WAIT_MS = 200
_COLLECTION = "$cmd.aggregate"


class Page(NamedTuple):
    #: Whole events: the fragments of a large one are joined.
    changes: list[Row]
    #: Resumes after these changes; None while an event's fragments are still arriving.
    token: str | None


class _OneServer:
    """Selects the same server each time, because a cursor lives on one."""

    def __init__(self) -> None:
        self._address: object = None

    def __call__(self, servers: Sequence[ServerDescription]) -> Sequence[ServerDescription]:
        chosen = [server for server in servers if server.address == self._address]
        if servers and not chosen:
            chosen = [min(servers, key=lambda server: server.round_trip_time or 0)]
            self._address = chosen[0].address
        return chosen


class ChangeCursor:
    def __init__(self, settings: MongoSettings) -> None:
        # No read timeout: the server is silent while it passes over a long run of unwanted changes.
        # The driver's heartbeats notice a dead one.
        self._client = connect(settings, server_selector=_OneServer(), maxPoolSize=1)
        self._whole_cluster = settings.database is None
        self._database = self._client[settings.database or "admin"]
        self._session: pymongo.client_session.ClientSession | None = None
        self._id = 0
        self._fragments: Row = {}

    @property
    def cluster_time(self) -> Mapping[str, Any] | None:
        """The server's signed proof of the latest time it has told of."""
        return self._session.cluster_time if self._session else None

    def open(
        self,
        position: Position | None,
        *,
        split: bool = False,
        unwanted: Mapping[str, list[str]] | None = None,
    ) -> str:
        """Start after `position`, or now. Returns the token of that place."""
        self._stream = {
            "fullDocument": "whenAvailable",
            "fullDocumentBeforeChange": "whenAvailable",
            "showExpandedEvents": True,
            **({"allChangesForCluster": True} if self._whole_cluster else {}),
        }
        self._stages: list[Row] = []
        if unwanted and position:
            ignored = [{"ns.db": db, "ns.coll": {"$in": names}} for db, names in unwanted.items()]
            # The server resumes only if it is let see the event that the token names.
            later = {"clusterTime": {"$gt": positions.cluster_time(position)}}
            rows = {"operationType": {"$in": _ROW_OPERATIONS}, "$or": ignored, **later}
            self._stages.append({"$match": {"$nor": [rows]}})
        self._stages.append({"$unset": ["updateDescription", "clusterTime", "collectionUUID"]})
        if split:
            self._stages.append({"$changeStreamSplitLargeEvent": {}})
        self._session = self._client.start_session(causal_consistency=False)
        return self._aggregate(position)

    def next_page(self) -> Page:
        """Waits a moment if there is nothing new."""
        cursor = self._command(
            "getMore", Int64(self._id), collection=_COLLECTION, batchSize=_BATCH_SIZE,
            maxTimeMS=_WAIT_MS,
        )["cursor"]  # fmt: skip
        self._id, changes = cursor["id"], cursor["nextBatch"]
        if any("splitEvent" in change for change in changes):
            changes = [whole for change in changes if (whole := self._join(change))]
        if self._fragments:
            return Page(changes, None)
        token: str = (cursor.get("postBatchResumeToken") or changes[-1]["_id"])["_data"]
        if not self._id:  # the one database that is watched was dropped
            self._aggregate(positions.after(token))
        return Page(changes, token)

    def close(self) -> None:
        if self._id:
            with suppress(PyMongoError), pymongo.timeout(1):
                self._command("killCursors", _COLLECTION, cursors=[Int64(self._id)])
        self._client.close()

    def _aggregate(self, position: Position | None) -> str:
        stream = self._stream | (positions.stream_options(position) if position else {})
        pipeline = [{"$changeStream": stream}, *self._stages]
        cursor = self._command("aggregate", 1, pipeline=pipeline, cursor={"batchSize": 0})["cursor"]
        self._id = cursor["id"]
        return str(cursor["postBatchResumeToken"]["_data"])

    def _join(self, change: Row) -> Row | None:
        if (part := change.pop("splitEvent", None)) is None:
            return change
        self._fragments |= change  # the last fragment's token is the event's
        if part["fragment"] < part["of"]:
            return None
        whole, self._fragments = self._fragments, {}
        return whole

    def _command(self, name: str, value: Any, **arguments: Any) -> Row:
        return self._database.command(
            name, value, read_preference=self._client.read_preference, codec_options=CODEC,
            session=self._session, **arguments,
        )  # fmt: skip
