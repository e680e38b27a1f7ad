"""Both formats, from a real log to a file, and for what handlers can make of a change."""

import json
from datetime import date
from decimal import Decimal

import msgspec
import pytest

import adpipe
from adpipe.plugin import Column, Table
from adpipe.testing import Harness
from adpipe_formats.debezium import Debezium
from adpipe_formats.maxwell import Maxwell
from adpipe_handlers import PassThrough
from tests.formats.all_types import DATABASE, formatted


@pytest.fixture(scope="module")
def project(mysql, tmp_path_factory):
    yield formatted(mysql, tmp_path_factory.mktemp("formats"))
    mysql.execute(f"DROP DATABASE {DATABASE}")


@pytest.fixture
def maxwell(project):
    lines = (project.folder / "maxwell.jsonl").read_text().splitlines()
    messages = [json.loads(line, parse_float=Decimal) for line in lines]
    return lambda table: [message for message in messages if message["table"] == table]


@pytest.fixture
def debezium(project):
    messages = project.messages("debezium.jsonl")
    return lambda table: [message for message in messages if message["source"]["table"] == table]


def holds(row, /, **expected):
    assert repr({name: row[name] for name in expected}) == repr(expected)


def test_maxwells_values(maxwell):
    one, two, _ = (message["data"] for message in maxwell("numbers"))
    holds(one, ubig=2**64 - 1, price=Decimal("1.2500"), count=128, b1=1, b12=0x0A01, y=2024)
    holds(two, wide=Decimal("1E-30"), price=Decimal("0.0000"))
    one, two, zero, _ = (message["data"] for message in maxwell("times"))
    holds(one, d="2024-02-29", dt="2024-02-29 01:02:03", dt3="2024-02-29 01:02:03.040")
    holds(one, ts2="2024-02-29 01:02:03.50", t="05:06:07", t3="838:59:59.000")
    holds(two, ts6="2024-01-01 00:00:00.000000", t3="-00:00:00.007")
    holds(zero, d="0000-00-00", dt3="0000-00-00 00:00:00.000", ts="0000-00-00 00:00:00")
    one, two, *_ = (message["data"] for message in maxwell("words"))
    holds(one, loose="café 🙂", lump="3q2+7w==", e="live", s=["a", "c"])
    holds(one["doc"], aa='é"\n')
    holds(two, e=None, s=[], doc=None)
    one, _, three = (message["data"] for message in maxwell("places"))
    holds(one, spot="POINT (1.5 -2)", line="LINESTRING (0 0, 1 1)")
    assert three["shape"] == (
        "GEOMETRYCOLLECTION (MULTIPOINT ((1 2), (3 4)), "
        "MULTIPOLYGON (((0 0, 4 0, 4 3, 0 0), (2 1, 3 1, 3 2, 2 1))), "
        "MULTILINESTRING ((0 0, 0.0000001 1)), GEOMETRYCOLLECTION EMPTY)"
    )


def test_maxwells_transactions_and_key_change(maxwell):
    ads = maxwell("ads")
    assert [(m["type"], m["data"]["id"], m.get("xoffset"), m.get("commit")) for m in ads] == [
        ("insert", 1, 0, None),
        ("insert", 2, 1, None),
        ("update", 1, None, True),
        ("update", 3, None, True),
        ("delete", 1, None, True),
    ]
    assert [m.get("old") for m in ads[2:]] == [{"bid": 1}, {"id": 2, "title": "two"}, None]
    assert list(ads[2]) == ["database", "table", "type", "ts", "xid", "commit", "data", "old"]
    assert ads[0]["database"] == DATABASE
    assert 10**9 < ads[0]["ts"] < 10**10
    xids = [message["xid"] for message in ads]
    assert xids[0] == xids[1] == xids[2]
    assert len(set(xids)) == 3
    assert max(xids) < 2**53
    assert maxwell("tally")[1]["old"] == {"n": 1}


def test_debeziums_values(debezium):
    """These are as Debezium 3.6 gives them; the test against the real one covers every value."""
    one, two, three = (message["after"] for message in debezium("numbers"))
    holds(one, ubig=-1, price="MNQ=", count="AIA=", b1=True, b12="AQo=", b64="CAcGBQQDAoE=")
    holds(two, price="AA==", wide="AQ==", count="gA==", b1=False)
    holds(three, price="/38=", single=1.2345678)
    one, two, zero, _ = (message["after"] for message in debezium("times"))
    holds(one, d=19782, dt3=1709168523040, dt4=1709168523040500, ts2="2024-02-29T01:02:03.50Z")
    holds(two, d=-354285, dt3=-1, dt4=-100, t=-18367000000, t3=-7000)
    holds(zero, d=None, dt=None, dt4=None, ts=None)
    holds(debezium("required")[0]["after"], d=0, dt6=0, ts3="1970-01-01T00:00:00Z")
    one, two, three, four = (message["after"] for message in debezium("words"))
    holds(one, s="a,c", raw="fwAAAA==")
    assert [row["doc"] for row in (two, three, four)] == ["null", '"text"', None]
    holds(
        debezium("places")[0]["after"],
        mapped={"x": 2.25, "y": 48.5, "wkb": "AQEAAAAAAAAAAAACQAAAAAAAQEhA", "srid": 4326},
        shape={"wkb": "AQEAAAAAAAAAAAAIQAAAAAAAABBA", "srid": None},
    )


def test_debeziums_operations(debezium):
    one, two = {"id": 1, "title": "one", "bid": "ZA=="}, {"id": 2, "title": "two", "bid": "AMg="}
    raised = one | {"bid": "AJY="}
    assert [(m["op"], m["before"], m["after"]) for m in debezium("ads")] == [
        ("c", None, one),
        ("c", None, two),
        ("u", one, raised),
        ("d", two, None),
        ("c", None, two | {"id": 3, "title": "moved"}),
        ("d", raised, None),
        ("t", None, None),
    ]
    holds(debezium("ads")[1]["source"], name="shop", db=DATABASE, snapshot="false", row=1)


class Orders(adpipe.Handler):
    tables = ["shop.orders"]

    def on_write(self, event):
        return event.message({"total": event.row["total"]}, topic="sales")

    def on_update(self, event):
        yield self.on_write(event)
        yield event.notify("mail.sent", {"to": "a"})

    on_snapshot = on_write


def shaped(kind, messages):
    return [json.loads(message.body) for message in kind("shop").apply(messages)]


def test_a_handlers_own_messages():
    with Harness(Orders) as harness:
        harness.snapshot("shop.orders", {"id": 1, "total": 5, "card": "secret"})
        harness.update("shop.orders", {"id": 1}, {"id": 2, "card": "new secret"})
    assert [
        (m["table"], m["type"], m["data"], m.get("old"), m.get("commit"), "xid" in m)
        for m in shaped(Maxwell, harness.messages)
    ] == [
        ("sales", "bootstrap-insert", {"total": 5}, None, None, False),
        ("sales", "update", {"total": 5}, {"id": 1}, None, True),
        ("sent", "event", {"to": "a"}, None, True, True),
    ]
    assert [(m["op"], m["before"], m["after"]) for m in shaped(Debezium, harness.messages)] == [
        ("r", None, {"total": 5}),
        ("d", {"id": 1}, None),
        ("c", None, {"total": 5}),
        ("m", None, {"to": "a"}),
    ]


def test_the_halves_of_a_key_change_are_never_lost_when_sent_apart():
    with Harness(PassThrough, rows={"shop.ads": [{"id": 1}]}) as harness:
        halves = harness.update("shop.ads", {"id": 1}, {"id": 2})
    apart = [message for half in halves for message in shaped(Maxwell, [half])]
    assert [(m["type"], m["data"]) for m in apart] == [("delete", {"id": 1}), ("insert", {"id": 2})]
    assert [message.seq for message in Maxwell("shop").apply(halves)] == [halves[0].seq]


@pytest.mark.parametrize("kind, field", [(Maxwell, "data"), (Debezium, "after")])
def test_a_value_that_is_not_of_its_columns_type_is_left_alone(kind, field):
    row = {
        "id": "hidden", "price": "007", "dear": ["n/a"], "day": "2021-02-30",
        "at": date(2024, 1, 1), "spot": {"srid": 0, "wkb": "AQ=="}, "bits": -1, "span": 3,
    }  # fmt: skip
    kinds = ["integer", "decimal", "decimal", "date", "datetime", "geometry", "bit", "time"]
    columns = [
        Column(*pair, size=64, unsigned=True, native="point")
        for pair in zip(row, kinds, strict=True)
    ]
    with Harness(PassThrough) as harness:
        (message,) = harness.write("shop.ads", row)
    schema = Table("shop.ads", ("id",), tuple(columns), "shop")
    message.event = msgspec.structs.replace(message.event, schema=schema)
    assert shaped(kind, [message])[0][field] == row | {"at": "2024-01-01"}
