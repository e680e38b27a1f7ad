import pytest

from adpipe.plugin import Table
from adpipe.testing.sink_driver import deliver, open_sink
from tests.sql.databases import DIALECTS, empty_store


@pytest.fixture(params=DIALECTS)
def store(request):
    with empty_store(request, request.param) as store:
        yield store


@pytest.fixture
def opened(store, tmp_path):
    """Opens a sink on the store. Keywords are settings, or `context`."""

    def opened(context=None, **settings):
        return open_sink({"type": "sql", "url": store.url, **settings}, tmp_path, **context or {})

    return opened


@pytest.fixture
def send(opened):
    """Writes batches through a new sink, as after a restart, and returns why any were refused."""

    def send(*batches, **settings):
        with opened(**settings) as sink:
            return [rejection.reason for rejection in deliver(sink, *batches)]

    return send


@pytest.fixture
def copied(opened):
    """A topic's rows as `verify` reads them, which is without their nulls."""

    def copied(topic="t"):
        with opened() as sink:
            return [record.value for record in sink.records({topic: Table(topic)})]

    return copied
