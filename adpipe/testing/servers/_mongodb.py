"""MongoDB: a replica set of any size, or a standalone server."""

import socket
from collections.abc import Sequence
from typing import Any, Self

import pymongo

from adpipe.testing.servers._base import Server
from adpipe.testing.servers._install import Progress
from adpipe.testing.waiting import wait_until


class MongoDB(Server):
    """A replica set of `members` servers, or with `standalone` one server outside any set.

    This object is the first member. `members` lists them all, each with its own `kill` and
    `start`; `stop` on the first ends the whole set. `options` are further mongod flags.
    """

    def __init__(
        self,
        version: str = "8.0",
        members: int = 1,
        standalone: bool = False,
        options: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.specs = [f"mongodb={version}"]
        self.standalone = standalone
        self.options = list(options)
        self.members = [self, *(MongoDB(version, options=options) for _ in range(members - 1))]
        self._needs_initiating = not standalone
        for member in self.members[1:]:
            member._needs_initiating = False

    @property
    def url(self) -> str:
        hosts = ",".join(f"{member.host}:{member.port}" for member in self.members)
        return f"mongodb://{hosts}/" + ("" if self.standalone else "?replicaSet=adpipe")

    def connect(self, **options: Any) -> "pymongo.MongoClient[dict[str, Any]]":
        return pymongo.MongoClient(self.url, **options)

    def primary(self) -> "MongoDB":
        """Wait until a member takes writes, and return it."""

        def writable() -> MongoDB | None:
            alive = (member for member in self.members if member.running)
            return next((m for m in alive if m._command("hello")["isWritablePrimary"]), None)

        return wait_until(writable, self.start_timeout, "a MongoDB primary")

    def start(self, progress: Progress | None = None) -> Self:
        super().start(progress)
        try:
            if self._needs_initiating:
                for member in self.members[1:]:
                    member.start()
                self._initiate()
                self._needs_initiating = False
                self.primary()
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self) -> None:
        for member in self.members[1:]:
            member.stop()
        super().stop()

    def _initiate(self) -> None:
        members = [{"_id": n, "host": f"{m.host}:{m.port}"} for n, m in enumerate(self.members)]
        quick_elections = {"electionTimeoutMillis": 3000, "heartbeatIntervalMillis": 500}
        self._command(
            "replSetInitiate", {"_id": "adpipe", "members": members, "settings": quick_elections}
        )

    def _command(self, name: str, value: Any = 1) -> dict[str, Any]:
        client: pymongo.MongoClient[dict[str, Any]] = pymongo.MongoClient(
            self.host, self.port, directConnection=True, serverSelectionTimeoutMS=5000
        )
        with client:
            return client.admin.command(name, value)

    def _launch(self) -> None:
        (self.folder / "data").mkdir(exist_ok=True)
        replication = [] if self.standalone else ["--replSet=adpipe"]
        if replication and not any(option.startswith("--oplogSize") for option in self.options):
            replication.append("--oplogSize=990")
        self._spawn(
            [
                self.prefix / "bin/mongod",
                "--dbpath=data",
                f"--bind_ip={self.host}",
                f"--port={self.port}",
                "--nounixsocket",
                "--wiredTigerCacheSizeGB=0.25",
                "--setParameter=diagnosticDataCollectionEnabled=false",
                "--setParameter=shutdownTimeoutMillisForSignaledShutdown=0",
                *replication,
                *self.options,
            ]
        )

    def _probe(self) -> None:
        socket.create_connection((self.host, self.port)).close()  # fails sooner than pymongo
        self._command("hello")
