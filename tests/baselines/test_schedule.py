"""When the supervisor takes baselines."""

import time
from datetime import UTC, datetime

import pytest

from adpipe.plugin import ConfigError
from adpipe.runtime import BaselineSettings, State
from adpipe.testing import replay, wait_until
from adpipe_snapshots import schedule
from adpipe_snapshots.records import lease_of

HOUR = 3600


@pytest.fixture
def due(shop, inline_worker, monkeypatch):
    """Whether a baseline would be due this many seconds from now, at one every six hours."""
    shop.pipeline["baseline"]["every"] = "6h"

    def is_due(later=0):
        class Clock:
            def time():
                return time.time() + later

        monkeypatch.setattr(schedule, "time", Clock)
        with State(config := shop.config) as state:
            return schedule.is_due(config.pipeline(None), state)

    return is_due


def test_the_supervisor_takes_the_first_and_replaces_a_superseded_one(shop):
    shop.pipeline["baseline"]["every"] = "6h"
    with shop.start() as supervisor:
        supervisor.wait_for_log("has 100 rows", timeout=120)
        shop.execute("ALTER TABLE ads ADD COLUMN region INT DEFAULT 3")
        supervisor.wait_for_log("has 100 rows", count=2, timeout=120)
        wait_until(lambda: not shop.status()["baseline"]["superseded"])
        assert supervisor.stop() == 0
    assert [entry["superseded"] for entry in shop.listed()] == [False, True]
    assert replay(shop.cat()) == shop.table()
    assert "ERROR" not in supervisor.log


def test_missed_baselines_are_made_up_once_and_never_two_at_a_time(shop, due):
    assert not due(), "the pipeline starts first"
    shop.run()
    assert due()
    shop.create()
    assert [due(hours * HOUR) for hours in (0, 5.9, 6.1, 100)] == [False, False, True, True]
    with State(shop.config) as state:
        lease = lease_of(state, shop.name)
        assert lease.acquire()
        with lease.kept():
            assert not due(100 * HOUR)
    assert due(100 * HOUR)


def test_a_table_that_keeps_going_stale_is_not_scanned_without_rest(shop, due):
    for column, rest in enumerate([0, 60, 120]):
        shop.create()
        shop.execute(f"ALTER TABLE ads ADD COLUMN c{column} INT DEFAULT 3")
        shop.run()
        assert due(rest)
        assert not rest or not due(rest - 40)


def test_a_cron_line_is_in_utc():
    settings = BaselineSettings(every="30 3 * * MON,FRI")
    monday, friday = (datetime(2024, 1, day, 3, 30, tzinfo=UTC).timestamp() for day in (1, 5))
    assert settings.next_after(monday - 1) == monday
    assert settings.next_after(monday + 0.5) == friday
    assert settings.interval == 4 * 24 * HOUR


@pytest.mark.parametrize("every", ["often", "0s", "-1h", "61 * * * *", "0 0 30 2 *", ""])
def test_a_schedule_that_never_comes_is_refused(shop, every):
    shop.pipeline["baseline"]["every"] = every
    with pytest.raises(ConfigError, match="`every`"):
        shop.config.pipeline(None)
