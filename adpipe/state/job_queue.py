"""Work that a command leaves for whichever process holds the pipeline.

Anyone may add or remove a job; only the lease's holder moves one on.
"""

import time
from typing import Any, NamedTuple

import sqlalchemy as sa

from adpipe.database import Database
from adpipe.state.tables import jobs

_KEEP_ENDED = 86400  # for a command that went away without collecting its result


class Job(NamedTuple):
    id: int
    pipeline: str
    kind: str
    arguments: Any
    #: What the job last saved; None at first.
    progress: Any
    result: Any
    error: Any
    ended_at: float | None


class JobQueue:
    def __init__(self, database: Database, pipeline: str) -> None:
        self._database = database
        self._pipeline = pipeline
        self._select = sa.select(*(jobs.c[name] for name in Job._fields))
        self._pending = self._select.where(
            jobs.c.pipeline == pipeline, jobs.c.ended_at.is_(None)
        ).order_by(jobs.c.id)

    def pending(self) -> list[Job]:
        with self._database.reading() as connection:
            return [Job(*row) for row in connection.execute(self._pending)]

    def get(self, job: int) -> Job | None:
        with self._database.reading() as connection:
            row = connection.execute(self._select.where(jobs.c.id == job)).first()
        return Job(*row) if row else None

    def add(self, connection: sa.Connection, kind: str, arguments: Any) -> int:
        connection.execute(jobs.delete().where(jobs.c.ended_at < time.time() - _KEEP_ENDED))
        insert = jobs.insert().values(pipeline=self._pipeline, kind=kind, arguments=arguments)
        key: Any = connection.execute(insert).inserted_primary_key
        return int(key.id)

    def update(self, connection: sa.Connection, job: int, **values: Any) -> None:
        connection.execute(jobs.update().where(jobs.c.id == job).values(values))

    def remove(self, job: int) -> None:
        with self._database.writing() as connection:
            connection.execute(jobs.delete().where(jobs.c.id == job))
