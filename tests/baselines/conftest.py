from contextlib import nullcontext
from functools import partial

import pytest

from adpipe_snapshots import create
from adpipe_snapshots.chunk import take_turn
from adpipe_snapshots.workers import Worker
from tests.baselines.shop import Shop


class Inline(Worker):
    def _start(self, order, task):
        return partial(take_turn, order, task)

    def close(self):
        pass


@pytest.fixture
def inline_worker(monkeypatch):
    """Scans chunks in the test's own process, which saves the second that starting one takes."""
    monkeypatch.setattr(create, "hire", lambda settings: nullcontext([Inline()]))


@pytest.fixture(params=["mysql", "mysql_no_gtid", "mariadb"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def shop(tmp_path, mysql, name):
    return Shop(tmp_path, mysql, name, chunk_rows=40)
