import re
import signal
import time
from contextlib import ExitStack

import psycopg
import pytest

from adpipe.config import load_config
from adpipe.state import State
from adpipe.testing import wait_until
from adpipe.testing.proxy import Proxy
from tests.supervisor.site import Site

LEASE = 3


def new_postgresql_database(server, name):
    with psycopg.connect(server.url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{server.url.rpartition('/')[0]}/{name}"


@pytest.fixture(params=["postgresql", "mysql"])
def make_sites(request, name, tmp_path):
    server = request.getfixturevalue(request.param)
    if request.param == "mysql":
        server.execute(f"CREATE DATABASE {name}")
        url = f"mysql://root@127.0.0.1:{server.port}/{name}"
    else:
        url = new_postgresql_database(server, name)
    common = {"inbox": tmp_path / "inbox", "state": url, "lease": LEASE}
    return lambda *pipelines: [Site(tmp_path / site, *pipelines, **common) for site in "ab"]


def signal_all(run, number):
    for process in (run, *run.children()):
        process.send_signal(number)


def test_supervisors_started_together_on_an_empty_database_divide_the_pipelines(make_sites):
    names = ["one", "two"]
    sites = make_sites(*names)
    with ExitStack() as stack:
        runs = {site: stack.enter_context(site.start()) for site in sites}
        wait_until(lambda: all(site.ready() for site in sites), what="both to be ready")
        for name in names:
            (holder,) = [site for site in sites if site.is_in("running", pipeline=name)]
            (standby,) = [site for site in sites if site.is_in("standby", pipeline=name)]
            holder.deliver("first", name)
            assert not standby.messages(name)
            assert standby.metrics()("lag_seconds", pipeline=name) is None

        assert runs[holder].stop() == 0
        for name in names:
            standby.deliver("second", name)
            assert sum(len(site.messages(name)) for site in sites) == 2
        assert not any("ERROR" in run.log or "restarting" in run.log for run in runs.values())


def test_a_frozen_holder_is_replaced_and_changes_nothing_when_it_wakes(
    make_sites, postgresql, name
):
    old, new = make_sites()
    copy = new_postgresql_database(postgresql, f"{name}_copy")

    def content():
        with psycopg.connect(copy) as connection:
            return connection.execute("SELECT content FROM files WHERE path = 'page'").fetchall()

    with Proxy(postgresql.port) as proxy, ExitStack() as stack:
        old.pipelines["main"]["sinks"]["copy"] = {"type": "sql", "url": proxy.url(copy)}
        new.pipelines["main"]["sinks"]["copy"] = {"type": "sql", "url": copy}
        frozen = stack.enter_context(old.start())
        old.deliver("page")
        old.wait_for("events_total")
        stack.enter_context(new.start())
        new.wait_for("pipeline_state", state="standby")
        lease = stack.enter_context(State(load_config(new.folder / "adpipe.yaml"))).lease(
            "pipeline main"
        )

        # This write has passed the holder's own look at its lease, and waits on the wire.
        proxy.stall()
        old.put("page", "older")
        wait_until(lambda: len(old.messages()) == 2, what="the older version to leave")
        signal_all(frozen, signal.SIGSTOP)
        held = lease.holder()
        assert held["pid"] == frozen.children()[0].pid
        assert held["expires_at"] <= time.time() + LEASE
        successor = wait_until(lambda: (h := lease.holder()) and h["pid"] != held["pid"] and h)
        taken_at = successor["expires_at"] - LEASE
        assert held["expires_at"] <= taken_at < held["expires_at"] + LEASE

        new.put("page", "newer")
        wait_until(lambda: content() == [("newer",)], what="the newer version")
        new.wait_for("events_total", lambda count: count == len(new.messages()))
        checkpoint = new.stored()["position"]

        signal_all(frozen, signal.SIGCONT)
        proxy.resume()
        old.wait_for("pipeline_state", state="standby")
        assert content() == [("newer",)]
        assert new.stored()["position"] == checkpoint
        assert lease.holder()["pid"] == successor["pid"]
        assert len(old.messages()) == 2
        assert new.messages()[0]["seq"] > old.messages()[-1]["seq"]
        assert not re.search("Traceback|restarting", frozen.log)
