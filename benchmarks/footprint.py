"""What adpipe costs when it does little: start-up, idling, and memory with many tables."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from adpipe.testing import Project
from adpipe.testing.servers import MySQL
from benchmarks.harness import count_lines, measure_run, report, scaled, scratch

_IDLE_SECONDS = 30


def seconds_of(*command: str) -> float:
    def once() -> float:
        began = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(9))


def idle(server: MySQL) -> None:
    with scratch() as folder, Project(folder, {"type": "mysql", "url": server.url}).start() as run:
        run.wait_for_log("Stage: live")
        family = [psutil.Process(run.pid), *run.children()]
        before = sum(sum(member.cpu_times()[:2]) for member in family)
        time.sleep(_IDLE_SECONDS)
        used = sum(sum(member.cpu_times()[:2]) for member in family) - before
        memory = sum(member.memory_info().rss for member in family) / 1e6
        assert run.running
    report("idle: CPU, supervisor and child", 100 * used / _IDLE_SECONDS, "% of a core", at_most=1)
    report("idle: memory, supervisor and child", memory, "MB")


def many_tables(server: MySQL, tables: int, changes: int) -> None:
    database = f"tables_{tables}"
    columns = ", ".join(f"c{number} VARCHAR(20) DEFAULT 'some text'" for number in range(11))
    server.execute(f"CREATE DATABASE {database}")
    server.execute(
        *(f"CREATE TABLE t{n} (id INT PRIMARY KEY, {columns})" for n in range(tables)),
        database=database,
    )
    with scratch() as folder:
        project = Project(folder, {"type": "mysql", "url": server.url})
        project.run()
        rows = ", ".join(f"({key})" for key in range(changes // tables))
        server.execute(
            *(f"INSERT INTO t{n} (id) VALUES {rows}" for n in range(tables)), database=database
        )
        run = measure_run(project)
        assert count_lines(folder / "changes.jsonl") == changes
    report(f"peak memory, {changes:,} changes in {tables:,} tables", run.peak_mb, "MB", at_most=200)


def main() -> None:
    command = str(Path(sys.executable).with_name("adpipe"))
    extra = seconds_of(command, "--help") - seconds_of(sys.executable, "-c", "pass")
    report("adpipe --help, beyond a bare Python start", extra, "s", at_most=0.3)
    with MySQL() as server:
        idle(server)
        for tables in (10, scaled(5000, multiple_of=500)):
            many_tables(server, tables, changes=scaled(5000, multiple_of=500) * 20)
