import json

import pytest

from adpipe.plugin import AdpipeError, ConfigError, Unavailable
from adpipe.testing.sink_contract import SinkContract, Target
from adpipe.testing.sink_driver import Changes, deliver, make_sink, open_sink
from adpipe.testing.waiting import wait_until


class TestContract(SinkContract):
    @pytest.fixture
    def target(self, broker, config, name):
        received = {}

        def messages():
            # By `seq`, because a broker that crashed delivers again some that were acked.
            for message in broker.messages(name, remove=True):
                received.setdefault(message["seq"], message)
            return list(received.values())

        return Target(config, messages=messages, server=broker)


class TestContractPacked(TestContract):
    # The crash test in test_crashes.py packs.
    test_survives_sigkill_and_an_outage_under_live_writes = None

    @pytest.fixture
    def config(self, config):
        return config | {"pack": 7}


def test_a_message_is_persistent_and_carries_its_id(broker, config, name, changes, tmp_path):
    with open_sink(config, tmp_path) as sink:
        deliver(sink, [message := changes.put("a")])
    ((method, properties, body),) = broker.deliveries(name)
    assert (method.exchange, method.routing_key, body) == (name, "shop.ads.write", message.body)
    assert (properties.delivery_mode, properties.message_id) == (2, message.id)
    assert properties.content_type == "application/json"


def test_routing_keys_are_escaped_and_fit(broker, config, name, tmp_path):
    changes = Changes("my.shop")
    tables = ["a.b", "a%2Eb", "界" * 90 + "1", "界" * 90 + "2"]
    messages = [changes.put("a", table=table) for table in tables]
    messages.append(messages[0].event.notify("own.topic", {}))
    messages[-1].id, messages[-1].seq, messages[-1].body = "i" * 300, messages[-2].seq + 1, b"{}"
    with open_sink(config, tmp_path) as sink:
        deliver(sink, messages)
    dotted, escaped, long, longer, own = (m.routing_key for m, _, _ in broker.deliveries(name))
    assert (dotted, escaped) == ("my%2Eshop.a%2Eb.write", "my%2Eshop.a%252Eb.write")
    assert own == "own.topic.event"
    assert long != longer
    assert long.startswith("my%2Eshop.界") and long.endswith(".write") and long.count(".") == 2


def test_an_exchange_and_routing_key_like_maxwells(broker, config, name, changes, tmp_path):
    config |= {
        "exchange": {"name": name, "type": "fanout", "durable": False},
        "routing_key": "{pipeline}/{database}.{table}",
        "bigint": "string",
    }
    with open_sink(config, tmp_path) as sink:
        deliver(sink, [changes.put("a", amount=7)])
    ((method, _, body),) = broker.deliveries(name)
    assert (method.routing_key, json.loads(body)["data"]["amount"]) == ("main/shop.ads", "7")


def test_packing_joins_runs_of_one_routing_key(broker, config, name, changes, tmp_path):
    messages = [*(changes.put(code) for code in "abcd"), changes.delete("a")]
    messages += [changes.put(code, "x" * 150_000) for code in "ef"]
    with open_sink(config | {"pack": 3}, tmp_path) as sink:
        deliver(sink, messages)
    packs = broker.deliveries(name)
    assert [len(body.splitlines()) for _, _, body in packs] == [3, 1, 1, 1, 1]
    assert {properties.content_type for _, properties, _ in packs} == {"application/x-ndjson"}
    assert broker.bodies(name) == [message.body for message in messages]


@pytest.mark.parametrize(("kind", "pack"), [("classic", True), ("quorum", False)])
def test_partitions_split_by_key(broker, config, name, changes, tmp_path, kind, pack):
    queues = {name: {"bind": ["shop.ads.*"], "partitions": 3, "type": kind}, f"{name}-all": ["#"]}
    rows = [changes.put(f"k{number % 40}", amount=number) for number in range(200)]
    other, truncate = changes.put("a", table="bids"), changes.truncate()
    for batch in (rows[:100], [*rows[100:], other, truncate]):
        with open_sink(config | {"queues": queues, "pack": pack}, tmp_path) as sink:
            deliver(sink, batch)

    def count(queue):
        return broker.do("queue_declare", queue, passive=True).method.message_count

    if not pack:  # a quorum queue's count lags
        wait_until(lambda: sum(count(f"{name}.{number}") for number in range(3)) == 203)
    parts = [broker.bodies(f"{name}.{number}") for number in range(3)]
    assert sum(map(len, parts)) == len(rows) + 3
    for part in parts:
        codes = {json.loads(body)["key"]["code"] for body in part[:-1]}
        assert len(codes) > 5
        assert part == [*(m.body for m in rows if m.key["code"] in codes), truncate.body]
    assert len(broker.bodies(f"{name}-all")) == 202


def test_a_key_never_changes_partition(broker, config, name, changes, tmp_path):
    config["queues"] = {name: {"bind": ["#"], "partitions": 4}}
    with open_sink(config, tmp_path) as sink:
        messages = [changes.put(code) for code in "abcdefgh"]
        messages[0].key = {"code": object()}  # as a source with types of its own leaves it
        deliver(sink, messages)
    parts = ["".join(m["key"]["code"] for m in broker.messages(f"{name}.{n}")) for n in range(4)]
    assert parts == ["h", "b", "adef", "cg"]  # by the formula in docs/amqp.md


def test_tls(broker, config, name, changes, tmp_path):
    config |= {"url": f"amqps://guest@127.0.0.1:{broker.tls_port}/", "password": "guest"}
    for tls in ({"ca": broker.cert}, {"verify": False}):
        with open_sink(config | {"tls": tls}, tmp_path) as sink:
            deliver(sink, [changes.put("a")])
    assert len(broker.bodies(name)) == 2
    assert_permanent(config, tmp_path, "certificate .* is not trusted")


def assert_permanent(config, folder, text):
    with pytest.raises(AdpipeError, match=text) as raised, open_sink(config, folder):
        pass
    assert not isinstance(raised.value, Unavailable)
    assert raised.value.cure
    errors = [f.text for f in make_sink(config, folder).check() if f.level == "error"]
    assert errors == [raised.value.problem]
    return raised.value


def test_faults_that_need_a_person_are_not_retried(broker, config, name, tmp_path):
    error = assert_permanent(config | {"password": "wrong-word"}, tmp_path, "refused the login")
    assert "wrong-word" not in error.problem
    assert_permanent(config | {"url": f"{broker.url}absent"}, tmp_path, "absent")
    broker.do("queue_declare", name, durable=True, arguments={"x-queue-type": "quorum"})
    assert_permanent(config, tmp_path, "inequivalent arg")


def test_doctor_creates_nothing(broker, config, name, tmp_path):
    for _ in range(2):
        findings = [finding.text for finding in make_sink(config, tmp_path).check()]
        assert f"The queue {name} will be created." in findings


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ({"url": "http://broker"}, "amqp://"),
        ({"url": "amqp://broker:port"}, "URL cannot be used"),
        ({"routing_key": "{topik}"}, "no field {topik}"),
        ({"routing_key": "{topic.__class__}"}, "no field"),
        ({"routing_key": "{topic"}, "stray brace"),
        ({"routing_key": "x" * 250 + "{op}"}, "too long"),
        ({"queues": {"q": []}}, "bound to nothing"),
        ({"queues": {"q": ["shop.orders_*"]}}, "not a glob"),
        ({"queues": {"q" * 300: ["#"]}}, "bytes"),
        ({"queues": {"q": ["#"]}, "stream": {"name": "q"}}, "both a queue and the stream"),
        ({"pack": -1}, "pack"),
    ],
)
def test_bad_settings(tmp_path, setting, complaint):
    with pytest.raises(ConfigError, match=complaint):
        make_sink({"type": "amqp", "url": "amqp://127.0.0.1"} | setting, tmp_path)
