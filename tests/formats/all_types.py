"""A log with every column type and every kind of change, sent in both formats."""

from pathlib import Path

from adpipe.testing import Project
from adpipe.testing.servers import MySQL

STATEMENTS = Path(__file__).with_name("all_types.sql").read_text().split(";\n")[:-1]
DATABASE = "formats"


def formatted(server: MySQL, folder: Path):
    """A project that has written `maxwell.jsonl` and `debezium.jsonl` for the statements."""
    sinks = {
        name: {"type": "jsonl", "path": f"{name}.jsonl", "format": name}
        for name in ("maxwell", "debezium")
    }
    source = {"type": "mysql", "url": server.url, "tables": [f"{DATABASE}.*"]}
    project = Project(folder, source, sinks, name="shop")
    project.run()
    server.execute(f"CREATE DATABASE {DATABASE} CHARSET utf8mb4", f"USE {DATABASE}", *STATEMENTS)
    project.run()
    return project
