"""A baseline's speed beside a bare PyMySQL streaming cursor, and its memory at ten times the rows.

adpipe's figure is the whole command: start-up, handler, JSON, compression and synced files.
"""

import json
import random
import statistics
import time

from pymysql.cursors import SSDictCursor

from adpipe.testing import Project
from adpipe.testing.servers import MySQL
from benchmarks import workload
from benchmarks.harness import HANDLER, Run, measure_run, report, scaled, scratch

_RUNS = 3
_DISTINCT_ROWS = 10_000
_CURSOR_ROWS = 200_000


def fill(server: MySQL, database: str, rows: int) -> None:
    """The workload's table. The server multiplies the first rows, which is far quicker."""
    rng = random.Random(7)
    server.execute(f"CREATE DATABASE {database}")
    with server.connect(database) as connection, connection.cursor() as cursor:
        cursor.execute("SET sql_log_bin = 0")
        cursor.execute(workload.TABLE)
        cursor.executemany(
            f"INSERT INTO ads VALUES ({', '.join(['%s'] * 12)})",
            [workload.row(rng, key) for key in range(_DISTINCT_ROWS)],
        )
        cursor.execute("SHOW COLUMNS FROM ads")
        others = ", ".join(column[0] for column in cursor.fetchall()[1:])
        for first in range(_DISTINCT_ROWS, rows, _DISTINCT_ROWS):
            cursor.execute(
                f"INSERT INTO ads SELECT id + {first}, {others} FROM ads"
                f" WHERE id < {_DISTINCT_ROWS}"
            )


def bare_cursor(server: MySQL, database: str) -> float:
    """Rows a second that the driver reads as dicts, with nothing done to them."""
    with server.connect(database, cursorclass=SSDictCursor) as connection:
        cursor, began = connection.cursor(), time.perf_counter()
        cursor.execute(f"SELECT * FROM ads LIMIT {_CURSOR_ROWS}")
        return sum(1 for _ in cursor) / (time.perf_counter() - began)


def take(server: MySQL, database: str, rows: int, **settings: int) -> Run:
    with scratch() as folder:
        source = {"type": "mysql", "url": server.url, "tables": [f"{database}.ads"]}
        project = Project(folder, source, handlers=HANDLER, baseline=settings)
        run = measure_run(project, "baseline", "create", "--json")
        assert json.loads(run.stdout)["rows"] == rows, run.stdout
        assert project.cli("baseline", "check").exit_code == 0
        return run


def main() -> None:
    tenth = scaled(200_000, multiple_of=_DISTINCT_ROWS)
    rows = 10 * tenth
    with MySQL() as server:
        fill(server, "whole", rows)
        fill(server, "tenth", tenth)
        pairs = [(bare_cursor(server, "whole"), take(server, "whole", rows)) for _ in range(_RUNS)]
        cursor_rates, runs = zip(*pairs, strict=True)
        bare = statistics.median(cursor_rates)
        ours = rows / statistics.median(run.seconds for run in runs)
        report("baseline: a bare PyMySQL streaming dict cursor", bare, "rows/s")
        report(f"baseline: adpipe, {rows:,} rows", ours, "rows/s", target=50_000)
        report("baseline: adpipe over the bare cursor", ours / bare, "times", target=1.6)
        cpu = statistics.median(run.cpu_seconds for run in runs)
        report("baseline: adpipe, CPU per row", cpu / rows * 1e6, "µs")
        alone = take(server, "whole", rows, workers=1)
        report("baseline: adpipe with one worker", rows / alone.seconds, "rows/s")
        large = report("baseline: peak memory, all processes", max(r.peak_mb for r in runs), "MB")
        small = take(server, "tenth", tenth).peak_mb
        report("baseline: peak memory at a tenth of the rows", small, "MB")
        report("baseline: memory at ten times the rows", large / small, "times", at_most=1.2)
