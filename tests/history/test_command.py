import json
import subprocess
import sys

import httpx
from websockets.sync.client import connect

from adpipe.testing import Project, wait_until
from adpipe.testing.servers import free_port

SINKS = {"past": {"type": "history", "url": "sqlite:///history.db"}}


def test_from_mysql_to_the_command_and_the_supervisors_routes(mysql, name, tmp_path):
    def sql(*statements):
        mysql.execute(*statements, database=name)

    def history(*arguments):
        outcome = project.cli("history", f"{name}.ads", "7", *arguments)
        assert outcome.exit_code == 0, outcome.stderr
        return outcome.stdout

    mysql.execute(f"CREATE DATABASE {name}")
    sql("CREATE TABLE ads (id INT PRIMARY KEY, title TEXT, bid DECIMAL(6,2))")
    address = f"127.0.0.1:{free_port()}"
    source = {"type": "mysql", "url": mysql.url, "tables": [f"{name}.*"]}
    project = Project(tmp_path, source, SINKS, settings={"http": {"listen": address}})
    assert json.loads(history("--at", "now", "--json"))["state"] == "unknown"
    project.run()
    (start,) = mysql.query("SHOW BINARY LOG STATUS")
    sql("INSERT INTO ads VALUES (7, 'lamp\x1b[2J', 1)", "UPDATE ads SET bid = 2", "DELETE FROM ads")
    project.run()
    place = ["--file", start["File"], "--offset", str(start["Position"])]
    assert project.cli("position", "set", *place).exit_code == 0
    project.run()

    changes = [json.loads(line) for line in history("--json").splitlines()]
    assert [change["op"] for change in changes] == ["write", "update", "delete"]
    assert 'bid: "1.00" -> "2.00"' in history()
    pasts = [json.loads(history("--at", change["time"], "--json")) for change in changes]
    assert [past["row"] and past["row"]["bid"] for past in pasts] == ["1.00", "2.00", None]
    assert 'title: "lamp\\u001b[2J"' in history("--at", changes[1]["time"])
    assert "did not exist" in history("--at", "now")
    assert project.cli("history", "t", "7", "--at", "teatime").exit_code == 2
    assert project.cli("history", "t", "\udcff").exit_code == 2

    def page():
        try:
            wanted = {"transaction": changes[1]["transaction"]}
            return httpx.get(f"http://{address}/history", params=wanted, trust_env=False).json()
        except httpx.ConnectError:
            return None

    with project.start() as run:
        assert wait_until(page)["changes"] == [changes[1]]
        assert "adpipe[history]" in httpx.get(f"http://{address}/stream", trust_env=False).text
        with connect(f"ws://{address}/stream?after={changes[1]['seq']}", proxy=None) as stream:
            sql("INSERT INTO ads VALUES (8, 'live', 3)")
            assert [json.loads(stream.recv(60))["key"]["id"] for _ in range(2)] == [7, 8]
            assert run.stop() == 0
        assert "Traceback" not in run.log


def test_listing_the_command_imports_nothing_heavy():
    program = (
        "import sys; from adpipe_history import hooks; hooks.adpipe_commands();"
        "print([name for name in ('sqlalchemy', 'starlette') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
