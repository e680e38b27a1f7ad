import pytest
from redis import Redis

from adpipe.plugin import AdpipeError, Unavailable
from adpipe.testing.source_contract import SourceContract, Subject

pytest_plugins = ["adpipe.testing.fixtures"]


class TestKeyspace(SourceContract):
    resumes = False

    @pytest.fixture
    def client(self, redis):
        with Redis.from_url(redis.url, decode_responses=True) as client:
            client.config_set("notify-keyspace-events", "KAn")
            yield client

    @pytest.fixture
    def subject(self, redis, client, name):
        def number_of(key):
            return int(key.partition(":")[2])

        return Subject(
            {"type": "redis-keyspace", "url": redis.url, "prefix": f"{name}:"},
            "redis",
            put=lambda number, text: client.set(f"{name}:{number}", text),
            remove=lambda number: client.delete(f"{name}:{number}"),
            read=lambda: {number_of(key): client.get(key) for key in client.keys(f"{name}:*")},
            parse=lambda row: (number_of(row["key"]), row["value"]),
            disturb=lambda: client.set("another prefix", ""),
        )

    def test_a_dropped_connection_is_not_hidden(self, client, driver):
        driver.open().drain()
        client.client_kill_filter(_type="pubsub")
        with pytest.raises(Unavailable):
            driver.drain()
        assert [event.op for event in driver.open().drain()] == ["stale"]

    def test_a_silent_server_is_refused(self, client, driver):
        client.config_set("notify-keyspace-events", "")
        with pytest.raises(AdpipeError, match="CONFIG SET"):
            driver.open()
