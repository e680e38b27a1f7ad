import json
import socket
import threading
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta

import httpx
import jsonschema
import pytest
import uvicorn
from starlette.applications import Starlette
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from adpipe.testing import Project, wait_until
from adpipe.testing.sink_driver import deliver, open_sink
from adpipe_history.hooks import adpipe_routes
from tests.sql.databases import message

SINK = {"type": "history", "url": "sqlite:///history.db"}


class Site:
    def __init__(self, port):
        self.port = port
        self.client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False)

    def get(self, headers=None, **parameters):
        return self.client.get("/history", params=parameters, headers=headers)

    def stream(self, query="", headers=None, host="127.0.0.1", **options):
        connection = socket.create_connection(("127.0.0.1", self.port))
        url = f"ws://{host}:{self.port}/stream?{query}"
        return connect(url, sock=connection, additional_headers=headers, close_timeout=0, **options)

    def statuses(self, host="127.0.0.1", **headers):
        """What the page and the stream answer."""
        page = self.get(headers | {"Host": f"{host}:{self.port}"}).status_code
        try:
            with self.stream("after=0", headers, host) as stream:
                return page, 200 if stream.recv(30) else 0
        except InvalidStatus as error:
            return page, error.response.status_code


@pytest.fixture
def serve(tmp_path):
    """Serves the routes on loopback, whatever `listen` tells them."""

    @contextmanager
    def serving(http):
        source = {"type": "files", "path": "."}
        project = Project(tmp_path, source, {"out": SINK}, name="main", settings={"http": http})
        app = Starlette(routes=list(adpipe_routes(project.config)))
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            thread = threading.Thread(target=server.run, args=[[listener]])
            thread.start()
            site = Site(listener.getsockname()[1])
            with site.client:
                yield site
            server.should_exit = True
            thread.join()

    with ExitStack() as stack:
        yield lambda **http: stack.enter_context(serving(http))


@pytest.fixture
def sink(tmp_path):
    with open_sink(SINK, tmp_path) as sink:
        yield sink


def put(id, text="", **options):
    return message("write", {"id": id, "text": text}, ["id"], **options)


def received(stream, count):
    return [json.loads(stream.recv(30))["seq"] for _ in range(count)]


def test_pages_follow_their_cursor_and_their_description(serve, sink):
    site = serve()
    log = [put(number % 2, transaction=f"x{number // 5}") for number in range(25)]
    deliver(sink, log)
    description = site.client.get("/history/openapi.json").json()
    shape = description | {"$ref": "#/components/schemas/Page"}

    def walk(**parameters):
        page = site.get(**parameters, limit=4).json()
        jsonschema.validate(page, shape)
        rest = walk(**parameters | {"cursor": page["next"]}) if page["next"] else []
        return [change["seq"] for change in page["changes"]] + rest

    seqs = [each.seq for each in log]
    assert walk() == seqs
    assert walk(topic="t", key="1", order="newest") == seqs[1::2][::-1]
    assert walk(transaction="x1", op="write", since="1h ago", until="now") == seqs[5:10]
    assert walk(topic="t' OR 1=1 --") == walk(topic="t", key="99") == walk(op="delete") == []
    described = {p["name"] for p in description["paths"]["/history"]["get"]["parameters"]}
    assert [name for name in described if "unknown field" in site.get(**{name: "1"}).text] == []


def test_bad_parameters_are_named(serve, sink):
    site = serve()
    for name, value in [
        ("limit", "0"), ("limit", "1001"), ("cursor", "9" * 30), ("op", "upsert"), ("key", "1"),
        ("topics", "t"), ("sink", "other"), ("order", "up"),
    ]:  # fmt: skip
        answer = site.get(**{name: value})
        assert (answer.status_code, name in answer.json()["error"]) == (400, True)
    assert "not a time" in site.get(since="yesterday").json()["error"]
    with pytest.raises(InvalidStatus, match="400"), site.stream("after=x"):
        pass


def test_a_history_that_was_never_written_is_empty_until_it_is(serve, tmp_path):
    site = serve()
    assert site.get().json() == {"changes": [], "next": None, "complete_since": None}
    with site.stream() as stream, open_sink(SINK, tmp_path) as sink:
        deliver(sink, [first := put(1)])
        assert received(stream, 1) == [first.seq]


def test_the_stream_replays_and_then_follows_with_no_gap(serve, sink):
    site = serve()
    log = [put(number % 3) for number in range(1500)]
    deliver(sink, log[:700])
    with (
        site.stream(f"after={log[99].seq}") as replaying,
        site.stream() as live,
        site.stream("after=0&topic=t&key=2") as one_row,
    ):
        batches = [log[start : start + 10] for start in range(700, 1500, 10)]
        writer = threading.Thread(target=deliver, args=[sink, *batches])
        writer.start()
        assert received(replaying, 1400) == [each.seq for each in log[100:]]
        assert received(live, 800) == [each.seq for each in log[700:]]
        assert received(one_row, 500) == [each.seq for each in log[2::3]]
        writer.join()


def test_a_client_that_reads_nothing_holds_nobody_up(serve, sink):
    site = serve()
    log = [put(number, "x" * 200_000) for number in range(150)]  # more than any socket buffers
    with site.stream(max_queue=1, compression=None) as slow, site.stream() as quick:
        deliver(sink, *([each] for each in log))
        assert received(quick, 150) == [each.seq for each in log]
        assert 1 < len(site.get().json()["changes"]) < 100
        assert received(slow, 150) == [each.seq for each in log]


def test_the_stream_ends_rather_than_skip_what_has_expired(serve, tmp_path):
    site = serve()
    long_ago = datetime.now(UTC) - timedelta(days=9)
    log = [put(1, at=long_ago), put(2, at=long_ago), put(3, at=long_ago + timedelta(days=10))]
    with open_sink(SINK | {"retention": "2s"}, tmp_path) as sink:
        deliver(sink, log)
        wait_until(lambda: len(site.get().json()["changes"]) == 1)
    with (
        site.stream(f"after={log[0].seq}") as stream,
        pytest.raises(ConnectionClosed, match="4410"),
    ):
        stream.recv(30)
    for after in (0, log[1].seq):
        with site.stream(f"after={after}") as stream:
            assert received(stream, 1) == [log[2].seq]


def test_on_loopback_only_local_programs_read_rows(serve, sink):
    deliver(sink, [put(1)])
    site = serve(listen="127.0.0.1:9464")
    for host in ("127.0.0.1", "localhost", "[::1]"):
        assert site.statuses(host, Origin=f"http://{host}:{site.port}") == (200, 200)
    for origin in ("https://shop.example", "null", "http://127.0.0.1:1"):
        assert site.statuses(Origin=origin) == (403, 403)
    for rebound in ("shop.example", "127.0.0.1.shop.example"):
        assert site.statuses(rebound, Origin=f"http://{rebound}:{site.port}") == (403, 403)
        assert site.statuses(rebound) == (403, 403)


def test_beyond_loopback_rows_need_the_token(serve, sink):
    deliver(sink, [put(1)])
    assert serve(listen="0.0.0.0:9464").statuses() == (403, 403)
    for listen in ("0.0.0.0:9464", "127.0.0.1:9464"):
        site = serve(listen=listen, token="open-sesame")
        right = {"Authorization": "Bearer open-sesame"}
        assert site.statuses() == site.statuses(Authorization="Bearer open") == (401, 401)
        assert site.statuses("cdc.example", **right) == (200, 200)
        assert site.statuses(Origin="https://shop.example", **right) == (403, 403)
