"""Commands that change a pipeline's state, when things do not go as planned."""

from adpipe.state import State
from adpipe.testing import wait_until

VERSIONED = """
        version = {}
        def on_write(self, event):
            return event.message()
"""


def test_a_position_set_that_was_killed_never_takes_effect(shop):
    project = shop.project()
    shop.insert(1)
    with State(project.config) as database:
        state = database.pipeline(shop.name)
        holder = state.lease()
        assert holder.acquire()
        with holder.kept(), project.start("position", "set", "--now"):
            wait_until(state.jobs.pending)
    project.run()
    assert len(project.messages()) == 1
    assert (project.status()["jobs"], project.status()["stale"]) == ([], [])


def test_a_cancelled_first_snapshot_leaves_a_mark_that_is_cleared_without_the_source(shop):
    body = """
        def on_snapshot(self, event):
            raise adpipe.Stop
    """
    shop.insert(1)
    project = shop.project(body, source={"start": "snapshot"})
    project.pipeline["source"]["password"] = "no longer right"
    assert project.cli("backfill", "--cancel", "--json").json() == {"cancelled": 1}
    (mark,) = project.status()["stale"]
    assert mark["table"] == shop.ads and "backfill" in mark["cure"]
    assert project.cli("stale", "clear", "another").exit_code == 2
    assert project.cli("stale", "clear", shop.ads).exit_code == 0
    assert project.status()["stale"] == []


def test_a_backfill_keeps_the_mark_of_a_handler_that_it_cannot_resend(shop):
    project = shop.project()
    for name, version, extra in (("a", 1, ""), ("b", 1, "on_snapshot = on_write"), ("a", 2, "")):
        shop.write_handler(project, f"{VERSIONED.format(version)}        {extra}")
        (shop.folder / "handlers.py").rename(shop.folder / f"{name}.py")
        project.pipeline["handlers"] = ["a.py", "b.py"]  # two classes of one name
        if (shop.folder / "b.py").exists():
            project.run()
    assert project.cli("backfill", shop.ads).exit_code == 0
    (mark,) = project.status()["stale"]
    assert "no on_snapshot" in mark["reason"]
