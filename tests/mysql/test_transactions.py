"""Framing: only what was committed, each change once, from any position."""

import time
from contextlib import suppress
from datetime import UTC, datetime

import pymysql
import pytest

from adpipe.testing import servers
from tests.mysql.scanning import numbers
from tests.mysql.streaming import changes, drain, logged, replayed, selected, source_of, stale

TABLES = [
    "CREATE TABLE t (id INT PRIMARY KEY, v INT)",
    "CREATE TABLE other (id INT AUTO_INCREMENT PRIMARY KEY)",
]
MYISAM = "CREATE TABLE loose (id INT) ENGINE=MyISAM"


def xa(xid, *statements):
    return [f"XA START {xid}", *statements, f"XA END {xid}", f"XA PREPARE {xid}"]


@pytest.fixture(params=["mysql", "mysql_no_gtid", "mariadb"])
def server(request):
    return request.getfixturevalue(request.param)


def test_resuming_after_any_event_gives_exactly_the_rest(server, name):
    compress = not isinstance(server, servers.MariaDB)
    driver = source_of(server, name, tables=[f"{name}.t", f"{name}.u"])
    server.execute(
        *TABLES, "BEGIN", "INSERT INTO other VALUES (), ()", "INSERT INTO t VALUES (1, 0), (2, 0)",
        "SAVEPOINT s", "INSERT INTO other VALUES ()", "UPDATE t SET v = 1",
        "INSERT INTO other VALUES ()", "COMMIT", "FLUSH BINARY LOGS",
        *["SET binlog_transaction_compression = ON"] * compress,
        "INSERT INTO t VALUES (3, 0), (4, 0)",
        *xa("'a'", "DELETE FROM t WHERE id < 3"), "XA COMMIT 'a'",
        "CREATE TABLE u AS SELECT * FROM t", "RENAME TABLE t TO x, u TO t", "TRUNCATE t",
        database=name,
    )  # fmt: skip
    events = drain(driver)
    assert len(changes(events)) == 10
    assert len({event.id for event in events}) == len(events)

    def plain(some):
        return [(e.id, e.op, e.row, e.time, e.last, e.position) for e in some if e.op != "stale"]

    for index, event in enumerate(events):
        driver.checkpoint = event.position
        again = drain(driver)
        assert plain(again) == plain(events[index + 1 :])
        assert stale(events[index + 1 :]).items() <= stale(again).items()


def test_ids_and_origins(server, name):
    began = datetime.now(UTC).replace(microsecond=0)
    everything, some = source_of(server, name), source_of(server, name, tables=[f"{name}.t"])
    server.execute(
        *TABLES, "BEGIN", "INSERT INTO other VALUES (), ()", "INSERT INTO t VALUES (1, 0), (2, 0)",
        "INSERT INTO other VALUES ()", "COMMIT", database=name,
    )  # fmt: skip
    first, second = (event for event in drain(some) if event.op == "write")

    assert [e.id for e in drain(everything) if e.op == "write"][2:4] == [first.id, second.id]
    assert (first.index, first.last, second.index, second.last) == (3, False, 4, True)
    assert first.transaction == second.transaction
    assert began <= first.time <= datetime.now(UTC)
    source = second.origin.source
    logs = server.query(f"SHOW BINLOG EVENTS IN '{source['file']}' FROM {source['offset']}")
    assert logs[0]["Event_type"].endswith("Gtid")
    assert (source["gtid"] or "ANONYMOUS") in logs[0]["Info"]
    assert source["server_id"] == server.port
    assert logs[-1]["Info"] == f"COMMIT /* xid={second.origin.xid} */"
    assert first.position["done"] == 3
    assert second.position["offset"] == logs[-1]["End_log_pos"]


def test_uncaptured_rows_count_however_many_there_are(mysql, name):
    events = logged(
        mysql, name, *TABLES, "CREATE TABLE wide (v TEXT)", "INSERT INTO other VALUES (), ()",
        "BEGIN", f"INSERT INTO wide SELECT REPEAT('x', 5000) FROM {numbers(500)}",
        "INSERT INTO t VALUES (1, 0)", "COMMIT", tables=[f"{name}.t"],
    )  # fmt: skip
    assert events[-1].index == 501


@pytest.mark.versions
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("gtid", [False, True], ids=["by offset", "by GTID"])
def test_a_file_of_over_4_gib(name, gtid):
    """It takes 9 GB of disk for a moment."""
    with servers.MySQL(gtid=gtid) as server:
        driver = source_of(server, name, tables=[f"{name}.t"], timeout="5m")
        server.execute(
            TABLES[0], "CREATE TABLE ballast (v LONGBLOB) ENGINE=BLACKHOLE", database=name
        )
        drain(driver)
        ballast = ["INSERT INTO ballast VALUES (REPEAT('x', 1 << 24))"] * 257
        server.execute(
            "BEGIN", "INSERT INTO t VALUES (1, 0)", *ballast, "INSERT INTO t VALUES (2, 0), (3, 0)",
            "COMMIT", "INSERT INTO t VALUES (4, 0)", database=name,
        )  # fmt: skip
        events = drain(driver)
        assert [event.row["id"] for event in events] == [1, 2, 3, 4]
        files = {row["Log_name"]: row["File_size"] for row in server.query("SHOW BINARY LOGS")}
        after = events[2].position
        assert 2**32 < files[after["file"]] - 100 < after["offset"] < files[after["file"]]
        for index in (1, 2):
            driver.checkpoint = events[index].position
            assert [e.id for e in drain(driver)] == [e.id for e in events[index + 1 :]]


@pytest.mark.parametrize("compression", ["OFF", "ON"])
def test_a_large_transaction_leaves_in_parts(each_mysql, name, compression):
    driver = source_of(each_mysql, name)
    each_mysql.execute("CREATE TABLE t (id INT PRIMARY KEY, v BLOB)", database=name)
    drain(driver)
    each_mysql.execute(
        f"SET binlog_transaction_compression = {compression}",
        f"INSERT INTO t SELECT i, RANDOM_BYTES(1000) FROM {numbers(18_000)} ORDER BY i",
        database=name,
    )
    batches = []
    with driver.open():
        while not batches or not batches[-1].boundary:
            if (batch := driver.read()) and batch.events:
                batches.append(batch)
    events = [event for batch in batches for event in batch.events]
    assert [event.row["id"] for event in events] == list(range(18_000))
    assert [event.index for event in events if event.last] == [18_000]
    assert max(len(batch.events) for batch in batches) < 1100
    assert all(batch.position == batch.events[-1].position for batch in batches)

    driver.checkpoint = batches[-3].position
    assert [e.id for e in drain(driver)] == [e.id for b in batches[-2:] for e in b.events]


ROLLBACKS = {
    "to a savepoint": [
        "BEGIN", "INSERT INTO t VALUES (1, 0)", "SAVEPOINT `Aé``b`", "INSERT INTO t VALUES (2, 0)",
        "SAVEPOINT inside", "INSERT INTO loose VALUES (1)", "UPDATE t SET v = 9",
        "ROLLBACK TO inside", "INSERT INTO t VALUES (3, 0)", "ROLLBACK TO `aE``B`",
        "INSERT INTO t VALUES (4, 0)", "COMMIT",
    ],
    "to a savepoint set first": [
        "BEGIN", "SAVEPOINT s", "INSERT INTO t VALUES (2, 0)", "INSERT INTO loose VALUES (1)",
        "ROLLBACK TO s", "INSERT INTO t VALUES (4, 0)", "COMMIT",
    ],
    "to a savepoint set twice": [
        "BEGIN", "INSERT INTO t VALUES (1, 0)", "SAVEPOINT s", "INSERT INTO t VALUES (2, 0)",
        "SET sql_mode = 'ANSI_QUOTES'", "SAVEPOINT s", "INSERT INTO t VALUES (3, 0)",
        "INSERT INTO loose VALUES (1)", "SET sql_quote_show_create = 0", "ROLLBACK TO s", "COMMIT",
    ],
    "whole": ["BEGIN", "INSERT INTO t VALUES (1, 0)", "INSERT INTO loose VALUES (1)", "ROLLBACK"],
    "whole, with a temporary table": [
        "BEGIN", "INSERT INTO t VALUES (1, 0)", "CREATE TEMPORARY TABLE x (i INT)",
        "INSERT INTO loose SELECT id FROM t", "DROP TEMPORARY TABLE x", "ROLLBACK",
    ],
    "whole, by a trigger's statement": [
        "CREATE TRIGGER both_kinds AFTER INSERT ON t FOR EACH ROW INSERT INTO loose VALUES (1)",
        "BEGIN", "INSERT INTO t VALUES (1, 0)", "INSERT INTO t VALUES (2, 0)", "ROLLBACK",
    ],
    "inside XA": [
        *xa(
            "'s'", "INSERT INTO t VALUES (1, 0)", "SAVEPOINT s", "INSERT INTO t VALUES (2, 0)",
            "INSERT INTO loose VALUES (1)", "ROLLBACK TO s",
        ),
        "XA COMMIT 's'",
    ],
}  # fmt: skip


@pytest.mark.parametrize("kind", ROLLBACKS)
@pytest.mark.parametrize("fixture", ["mysql_no_gtid", "mariadb"])
def test_rollbacks_beside_a_table_that_cannot_roll_back(request, fixture, name, kind):
    server = request.getfixturevalue(fixture)
    events = logged(server, name, TABLES[0], MYISAM, *ROLLBACKS[kind])
    assert replayed(events) == selected(server, name)
    assert not stale(events)
    if (fixture, kind) == ("mariadb", "to a savepoint"):  # MySQL cuts such rows from its log
        logs = server.query(f"SHOW BINLOG EVENTS IN '{events[0].origin.source['file']}'")
        assert any("ROLLBACK TO" in row["Info"] for row in logs)


@pytest.mark.parametrize("kind", ROLLBACKS)
def test_rollbacks_beside_an_aria_table(mariadb, name, kind):
    """Aria has transactions of a kind, yet cannot roll back."""
    events = logged(mariadb, name, TABLES[0], MYISAM.replace("MyISAM", "Aria"), *ROLLBACKS[kind])
    assert replayed(events) == selected(mariadb, name)


def test_prepared_rows_outlast_a_restart_and_the_log_that_held_them(each_server, name):
    server, driver = each_server, source_of(each_server, name)
    server.execute(*TABLES, database=name)
    big = f"INSERT INTO t SELECT i + 10, 0 FROM {numbers(3000)}"
    server.execute(*xa("X'00ff27', 'branch', 7", big), database=name)
    server.execute(*xa(f"'{name}'", "INSERT INTO t VALUES (1, 0)"), database=name)
    server.execute("INSERT INTO t VALUES (2, 0)", "FLUSH BINARY LOGS", database=name)
    assert changes(drain(driver)) == [("write", 2, 0)]
    assert len(driver.checkpoint["prepared"]) == 2
    server.execute(f"PURGE BINARY LOGS TO '{driver.checkpoint['file']}'")

    server.execute(f"XA ROLLBACK '{name}'", "XA COMMIT X'00ff27', 'branch', 7")
    events = drain(driver)

    assert sorted(changes(events)) == [("write", key, 0) for key in range(10, 3010)]
    assert "prepared" not in driver.checkpoint
    assert not list(driver.store.items(b"xa/"))


def test_an_xa_transaction_that_changes_nothing(server, name):
    driver = source_of(server, name)
    server.execute(*TABLES, *xa("'idle'", "SELECT * FROM t"), "XA COMMIT 'idle'", database=name)
    server.execute(*xa("'idle'", "UPDATE t SET v = 1"), database=name)
    with suppress(pymysql.Error):  # MariaDB has rolled it back by itself
        server.execute("XA COMMIT 'idle'")
    assert [event.op for event in drain(driver)] == ["schema", "schema"]


def test_an_xid_used_again_ahead_of_the_checkpoint(server, name):
    driver = source_of(server, name)
    server.execute(*TABLES, *xa("'same'", "INSERT INTO t VALUES (1, 0)"), database=name)
    drain(driver)
    server.execute(
        "XA COMMIT 'same'", *xa("'same'", "INSERT INTO t VALUES (2, 0)"), "XA COMMIT 'same'",
        database=name,
    )  # fmt: skip
    with driver.open():
        unconfirmed = driver.drain(confirm=False)
    assert changes(drain(driver)) == changes(unconfirmed) == [("write", 1, 0), ("write", 2, 0)]
    assert not list(driver.store.items(b"xa/"))


def test_a_prepare_from_before_the_start_is_found_in_the_log(server, name):
    source_of(server, name)
    server.execute(
        *TABLES, *xa("'old'", "INSERT INTO t VALUES (1, 0)"), "XA COMMIT 'old'",
        *xa("'old'", "INSERT INTO t VALUES (2, 0)"), database=name,
    )  # fmt: skip
    server.execute("FLUSH BINARY LOGS")
    driver = source_of(server, name)
    start = driver.checkpoint
    server.execute(
        "XA COMMIT 'old'", *xa("'old'", "INSERT INTO t VALUES (3, 0)"), "XA COMMIT 'old'",
        database=name,
    )  # fmt: skip
    assert changes(drain(driver)) == [("write", 2, 0), ("write", 3, 0)]

    deadline = time.monotonic() + 30  # MariaDB keeps a file until InnoDB has flushed its commits
    while server.query("SHOW BINARY LOGS")[0]["Log_name"] != start["file"]:
        server.execute(f"PURGE BINARY LOGS TO '{start['file']}'")
        assert time.monotonic() < deadline
    driver.checkpoint = start
    assert stale(drain(driver)) == {"t": True, "other": True}


def test_tagged_gtids_resume(mysql, name):
    driver = source_of(mysql, name)
    mysql.execute(
        *TABLES, "SET gtid_next = 'AUTOMATIC:a_tag'", "INSERT INTO t VALUES (1, 0), (2, 0)",
        "SET gtid_next = 'ffffffff-8080-0000-0000-00000000007f:z:9000000000000000000'",
        "INSERT INTO t VALUES (3, 0)", "SET gtid_next = 'AUTOMATIC'", "FLUSH BINARY LOGS",
        "INSERT INTO t VALUES (4, 0)", database=name,
    )  # fmt: skip
    events = [event for event in drain(driver) if event.op == "write"]
    assert ":a_tag:" in events[0].transaction
    assert events[2].transaction == "ffffffff-8080-0000-0000-00000000007f:z:9000000000000000000"
    assert events[0].time <= events[2].time <= events[3].time
    assert driver.checkpoint["gtids"] == driver.make().locate("now")["gtids"]
    driver.checkpoint = events[0].position
    assert [event.id for event in drain(driver)] == [event.id for event in events[1:]]


def test_mariadb_domains(mariadb, name):
    driver = source_of(mariadb, name)
    mariadb.execute(
        *TABLES, "SET gtid_domain_id = 7", "INSERT INTO t VALUES (1, 0), (2, 0)",
        "SET gtid_domain_id = 0", "INSERT INTO t VALUES (3, 0)",
        "SET gtid_domain_id = 7, server_id = 99", "INSERT INTO t VALUES (4, 0), (5, 0)",
        database=name,
    )  # fmt: skip
    events = [event for event in drain(driver) if event.op == "write"]
    assert driver.checkpoint["gtids"] == mariadb.query("SELECT @@gtid_binlog_pos AS p")[0]["p"]
    for index, event in enumerate(events):
        driver.checkpoint = event.position
        assert [e.id for e in drain(driver)] == [e.id for e in events[index + 1 :]]
