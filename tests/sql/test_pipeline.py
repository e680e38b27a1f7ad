"""The sink behind the real MySQL source, with `verify` and `rebuild`."""

from contextlib import ExitStack

import pytest

from adpipe.testing import Project
from adpipe.testing.live_writes import LiveWrites
from tests.formats.all_types import STATEMENTS
from tests.sql.databases import DIALECTS, empty_store


@pytest.fixture
def stores(request):
    with ExitStack() as stack:
        yield {name: stack.enter_context(empty_store(request, name)) for name in DIALECTS}


@pytest.fixture
def project(mysql, stores, name, tmp_path):
    source = {"type": "mysql", "url": mysql.url, "tables": [f"{name}.*"]}
    sinks = {dialect: {"type": "sql", "url": store.url} for dialect, store in stores.items()}
    return Project(tmp_path, source, sinks)


def test_every_type_verifies_and_damage_is_repaired(mysql, stores, project, name):
    zero_dates = ["*.d", "*.dt*", "*.ts*"]
    project.pipeline["sinks"]["postgresql"]["columns"] = dict.fromkeys(zero_dates, "text")
    project.run()
    mysql.execute(f"CREATE DATABASE {name} CHARSET utf8mb4", f"USE {name}", *STATEMENTS)
    project.run()
    for table in ("times", "required"):
        copy = stores["mysql"].query(f"SELECT * FROM {name}_{table} ORDER BY id")
        source = mysql.query(f"SELECT * FROM {name}.{table} ORDER BY id")
        assert [list(map(type, row.values())) for row in copy] == [
            list(map(type, row.values())) for row in source
        ]
    for dialect, store in stores.items():
        store.query(f"UPDATE {name}_numbers SET tiny = 5 WHERE id = 1")
        store.query(f"UPDATE {name}_numbers SET id = 99 WHERE id = 2")
        outcome = project.cli("verify", dialect, "--repair", "--json")
        found = [(each["kind"], each["key"]["id"]) for each in outcome.json()["differences"]]
        assert found == [("different", 1), ("missing", 2), ("extra", 99)]
        assert project.cli("verify", dialect).exit_code == 0


def test_a_rebuild_under_live_writes_ends_equal(mysql, stores, project, name):
    project.pipeline["baseline"] = {"path": "baselines"}
    writes = LiveWrites(mysql, name, pause=0.05)
    with writes:
        project.run()
        writes.wait_for_more(20)
        project.run()
        for dialect, store in stores.items():
            store.query(f"INSERT INTO {name}_ads (code) VALUES ('stray')")
            outcome = project.cli("rebuild", dialect)
            assert outcome.exit_code == 0, outcome
    project.run()
    wanted = sorted(writes.rows(), key=lambda row: row["code"])
    for store in stores.values():
        assert store.query(f"SELECT * FROM {name}_ads ORDER BY code") == wanted != []
        assert not [table for table in store.inspect("get_table_names") if "adpipe_old" in table]


def test_a_rewind_leaves_a_keyless_table_equal(mysql, stores, project, name):
    project.run()
    (start,) = mysql.query("SHOW BINARY LOG STATUS")
    mysql.execute(
        f"CREATE DATABASE {name}",
        f"CREATE TABLE {name}.bag (n INT)",
        f"INSERT INTO {name}.bag VALUES (1), (1), (1), (2)",
        f"DELETE FROM {name}.bag WHERE n = 1 LIMIT 1",
        f"UPDATE {name}.bag SET n = 3 WHERE n = 2",
    )
    project.run()
    place = ["--file", start["File"], "--offset", str(start["Position"])]
    assert project.cli("position", "set", *place).exit_code == 0
    project.run()
    for store in stores.values():
        rows = store.query(f"SELECT n FROM {name}_bag ORDER BY n")
        assert [row["n"] for row in rows] == [1, 1, 3]
