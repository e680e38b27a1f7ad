from adpipe.testing import replay, wait_until

POISON = """
        def on_write(self, event):
            with (HERE / "calls").open("a") as calls:
                calls.write(event.row["v"] + " ")
            yield event.message()
            if event.row["v"].startswith("bad") and not (HERE / "mended").exists():
                raise ValueError("cannot stomach it")
            yield event.notify("seen", f"{event.op} {event.row['v']}")
        on_update = on_delete = on_write
"""


def notifications(messages):
    return [message["data"] for message in messages if message["op"] == "event"]


def test_a_poison_row_is_retried_then_set_aside_and_the_rest_flows(shop):
    project = shop.project(POISON, on_error="dead_letter", retry={"attempts": 3, "backoff": "1ms"})
    shop.sql("INSERT INTO ads VALUES (1, 'a'), (2, 'bad'), (3, 'c')")
    project.run()
    assert (shop.folder / "calls").read_text().split() == ["a", "bad", "bad", "bad", "c"]
    assert [row["id"] for row in replay(project.messages())[shop.ads]] == [1, 3]
    (letter,) = project.cli("dead-letters", "list", "--json").json()
    assert (letter["table"], letter["key"]) == (shop.ads, {"id": 2})
    assert "cannot stomach it" in project.cli("dead-letters", "list").stdout
    status = project.status()
    assert status["dead_letters"] == 1 and "dead-letters retry" in status["stale"][0]["cure"]

    assert project.cli("dead-letters", "retry").exit_code == 1
    (letter,) = project.cli("dead-letters", "list", "--json").json()
    assert project.cli("dead-letters", "drop", "999").exit_code == 2
    assert project.cli("dead-letters", "drop", str(letter["number"])).exit_code == 0
    status = project.status()
    assert status["dead_letters"] == 0 and len(status["stale"]) == 1


def test_retry_sends_current_state_and_the_notifications_still_owed(shop):
    project = shop.project(POISON, on_error="dead_letter")
    shop.sql(
        "INSERT INTO ads VALUES (1, 'bad kept'), (2, 'bad changed'), (3, 'bad gone'), (4, 'fine')",
        "UPDATE ads SET v = 'newer' WHERE id = 2",
        "DELETE FROM ads WHERE id = 3",
        "UPDATE ads SET id = 5, v = 'bad moved' WHERE id = 4",
    )
    project.run()
    before = len(project.messages())
    assert project.status()["dead_letters"] == 5
    (shop.folder / "mended").touch()
    with project.start() as process:
        wait_until(lambda: project.status()["state"] == "running")
        assert project.cli("dead-letters", "retry", "--json").json() == {"retried": 5, "failed": 0}
        assert process.stop() == 0
    resent = project.messages()[before:]
    assert replay(project.messages())[shop.ads] == shop.rows()
    written = [m["data"]["v"] for m in resent if m["op"] in ("write", "update")]
    assert sorted(written) == ["bad kept", "bad moved", "newer"]
    assert notifications(resent) == [
        "write bad kept", "write bad changed", "write bad gone", "delete bad gone",
        "update bad moved",
    ]  # fmt: skip
    status = project.status()
    assert (status["dead_letters"], status["stale"]) == (0, [])


def test_a_retried_row_has_the_types_that_the_handler_first_saw(shop):
    shop.sql("ALTER TABLE ads ADD bid DECIMAL(6,3), ADD at DATETIME(3), ADD raw BLOB, ADD t TIME")
    body = """
        def on_write(self, event):
            if not (HERE / "first").exists():
                (HERE / "first").write_text(repr(event.row))
                raise ValueError
            return event.notify("again", repr(event.row))
    """
    project = shop.project(body, on_error="dead_letter")
    shop.sql("INSERT INTO ads VALUES (1, 'a', 1.5, '2024-01-01 01:02:03.5', X'FF00', '-01:02:03')")
    project.run()
    assert project.cli("dead-letters", "retry").exit_code == 0
    assert notifications(project.messages()) == [(shop.folder / "first").read_text()]
