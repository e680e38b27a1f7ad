"""A table that keeps changing while a test does its worst."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from adpipe.testing.servers import MySQL
from adpipe.testing.waiting import wait_until

__all__ = ["LiveWrites"]


class LiveWrites:
    """Creates `DATABASE.ads`; inside `with`, a thread makes seeded changes to it.

    There are inserts, updates, deletes and key changes, in transactions of one to eight. Each
    gives its row an `amount` never used before, so a lost change cannot hide behind a later one.
    """

    def __init__(self, server: MySQL, database: str, seed: int = 1, pause: float = 0.01) -> None:
        self.table = f"{database}.ads"
        #: The op, code and amount of each message that the committed changes must give, in order.
        self.changes: list[tuple[str, str, int]] = []
        self._server = server
        self._pause = pause
        self._random = random.Random(seed)
        self._amounts: dict[str, int] = {}
        self._count = 0
        self._stopping = threading.Event()
        server.execute(
            f"CREATE DATABASE {database}",
            f"CREATE TABLE {self.table} (code VARCHAR(100) PRIMARY KEY, title TEXT, amount BIGINT)"
            " CHARACTER SET utf8mb4",
        )

    def rows(self) -> list[dict[str, Any]]:
        return self._server.query(f"SELECT * FROM {self.table}")

    def wait_for_more(self, changes: int) -> None:
        wanted = len(self.changes) + changes
        wait_until(lambda: len(self.changes) >= wanted or self._writing.done(), what="more writes")

    def __enter__(self) -> Self:
        self._stopping.clear()
        self._thread = ThreadPoolExecutor(1)
        self._writing = self._thread.submit(self._write)
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.shutdown()
        self._writing.result()

    def _write(self) -> None:
        with self._server.connect(autocommit=False) as connection, connection.cursor() as cursor:
            while not self._stopping.wait(self._pause):
                made = [c for _ in range(self._random.randint(1, 8)) for c in self._change(cursor)]
                connection.commit()
                self.changes += made

    def _change(self, cursor: Any) -> list[tuple[str, str, int]]:
        self._count = amount = self._count + 1
        code, other = (f"k{number}" for number in self._random.sample(range(60), 2))
        before = self._amounts.pop(code, None)
        luck = self._random.random()
        if before is None:
            cursor.execute(f"INSERT INTO {self.table} VALUES (%s, 'café 北京', %s)", (code, amount))
            self._amounts[code] = amount
            return [("write", code, amount)]
        if luck < 0.2:
            cursor.execute(f"DELETE FROM {self.table} WHERE code = %s", (code,))
            return [("delete", code, before)]
        new = other if luck < 0.4 and other not in self._amounts else code
        cursor.execute(
            f"UPDATE {self.table} SET code = %s, amount = %s WHERE code = %s", (new, amount, code)
        )
        self._amounts[new] = amount
        if new == code:
            return [("update", code, amount)]
        return [("delete", code, before), ("write", new, amount)]
