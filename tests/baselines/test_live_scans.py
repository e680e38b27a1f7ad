"""`start: snapshot`, `backfill` and `lookup`: the scans that the pipeline makes itself."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from adpipe.testing import replay, wait_until
from tests.baselines.shop import Shop, Writer
from tests.mysql.scanning import IMPATIENT, held_commit


def scanned_ids(messages):
    return [message["key"]["id"] for message in messages if message.get("snapshot")]


@pytest.mark.parametrize(
    ("kind", "command"), [("mysql_no_gtid", ["run"]), ("mysql", ["backfill", "*.ads"])]
)
def test_a_scan_lets_changes_through_and_survives_a_kill(kind, command, name, tmp_path, request):
    shop = Shop(tmp_path, request.getfixturevalue(kind), name, rows=3000)
    shop.pipeline |= {"stages": {"snapshot_batch": 100}, "max_in_flight": 100}
    shop.pipeline["source"] |= {
        "start": "snapshot" if command == ["run"] else "now",
        "scan": {"rows_per_second": 2000},
    }
    shop.hold_scans(from_id=20_000)
    with Writer(shop).running():
        with shop.start(*command) as process:
            shop.wait_until_held(process)
        before = shop.messages()
        shop.release_scans()
        shop.run()
    shop.run()

    messages = shop.messages()
    assert replay(messages) == shop.table()
    assert max(scanned_ids(before)) < 20_000
    assert min(scanned_ids(messages[len(before) :])) > 10_000, "it went on where it was"
    scanned = [index for index, message in enumerate(messages) if message.get("snapshot")]
    among = [m for m in before[scanned[0] :] if not m.get("snapshot")]
    assert among, "live changes flowed between the chunks"


def test_a_lookup_waits_until_its_event_is_visible(server, name, tmp_path, caplog):
    shop = Shop(tmp_path, server, name, rows=3)
    shop.extend_handler("""
class Mine(Ads):
    def on_write(self, event):
        return event.message({"found": self.lookup(event.table, id=event.row["id"])})
""")
    shop.run()
    shop.pipeline["source"] |= IMPATIENT

    def run_until_delivered():
        wait_until(lambda: shop.run() or shop.messages())

    with ThreadPoolExecutor(1) as thread:
        with held_commit(server, f"INSERT INTO {name}.ads VALUES (5, 'held', 1)"):
            running = thread.submit(run_until_delivered)
            wait_until(lambda: "does not yet show" in caplog.text or running.done())
        running.result()
    found = [{"id": 5, "title": "held", "amount": 1}]
    assert [message["data"] for message in shop.messages()] == [{"found": found}]
