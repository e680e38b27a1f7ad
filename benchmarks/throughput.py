"""Catch-up speed to the jsonl sink, beside the peers, on the same log in the same run.

adpipe's figures are the whole command, start-up included. The peers' leave start-up out.
"""

import statistics
import struct
import time
from itertools import islice

from adpipe.testing import Project
from adpipe.testing.servers import MySQL
from benchmarks import debezium
from benchmarks.harness import HANDLER, Log, report, run_to_jsonl, scaled, scratch, write_log

_COM_BINLOG_DUMP, _STOP_AT_END = 0x12, 1
_RUNS = 3


def mysql_replication(log: Log, changes: int) -> float:
    """Changes a second that the library decodes, over the start of the log."""
    reader = log.library_reader()
    rows = (row for event in reader for row in event.rows)
    next(rows)
    began = time.perf_counter()
    decoded = sum(1 for _ in islice(rows, changes))
    seconds = time.perf_counter() - began
    reader.close()
    return decoded / seconds


def raw_dump(log: Log) -> float:
    """Changes a second at which the server sends its log to a reader that only discards it."""
    with log.server.connect(ssl_disabled=True) as connection:
        connection.query("SET @source_binlog_checksum = 'CRC32', @master_binlog_checksum = 'CRC32'")
        request = struct.pack("<IHI", log.offset, _STOP_AT_END, 4_000_003) + log.file.encode()
        buffer, tail, began = bytearray(2**20), b"", time.perf_counter()
        connection._execute_command(_COM_BINLOG_DUMP, request)
        # The end is a packet of five bytes whose first is 0xFE.
        while not (tail.startswith(b"\x05\0\0") and tail[4:5] == b"\xfe"):
            size = connection._sock.recv_into(buffer)
            assert size, "the server closed the dump"
            tail = (tail + buffer[max(0, size - 9) : size])[-9:]
        return log.changes / (time.perf_counter() - began)


def skipping(log: Log) -> float:
    """Changes a second that a running pipeline passes over in a table that it does not capture."""
    with scratch() as folder:
        handler = HANDLER.replace("*.ads", "*.another")
        Project(folder / "warm", log.source(start="now"), handlers=handler).run()
        project = Project(folder, log.source(), handlers=handler)
        began = time.perf_counter()
        project.run()
        seconds = time.perf_counter() - began
        assert not project.messages()
        (end,) = log.server.query("SHOW BINARY LOG STATUS")
        assert project.status()["position"]["offset"] == end["Position"]
    return log.changes / seconds


def compare(name: str, log: Log, times_library: float, times_debezium: float) -> None:
    peer = debezium.changes_per_second(log.server, log.database, log.changes)
    # In turns, so that both meet the same noise.
    pairs = [
        (mysql_replication(log, min(log.changes, 30_000)), run_to_jsonl(log)) for _ in range(_RUNS)
    ]
    rates, runs = zip(*pairs, strict=True)
    library = statistics.median(rates)
    report(f"{name}: mysql-replication, decoding only", library, "changes/s")
    ours = log.changes / statistics.median(run.seconds for run in runs)
    report(f"{name}: adpipe, handler to jsonl", ours, "changes/s")
    cpu = statistics.median(run.cpu_seconds for run in runs)
    report(f"{name}: adpipe, CPU per change", cpu / log.changes * 1e6, "µs")
    report(f"{name}: adpipe, peak memory", max(run.peak_mb for run in runs), "MB", at_most=200)
    report(f"{name}: adpipe over mysql-replication", ours / library, "times", target=times_library)
    if peer is None:
        print(f"{name}: Debezium is left out, as Java or its jars are missing")
    else:
        report(f"{name}: Debezium, warm, to JSON", peer, "changes/s")
        report(f"{name}: adpipe over Debezium", ours / peer, "times", target=times_debezium)


def main() -> None:
    with MySQL() as server:
        log = write_log(server, "bulk", scaled(2_000_000), per_transaction=100)
        compare("bulk", log, times_library=15, times_debezium=2.5)
        limit = statistics.median(raw_dump(log) for _ in range(_RUNS))
        report("bulk: the server's raw dump", limit, "changes/s")
        skipped = statistics.median(skipping(log) for _ in range(_RUNS))
        report("bulk: adpipe, skipping an uncaptured table", skipped, "changes/s")
        report("bulk: skipping over the raw dump", 100 * skipped / limit, "%", target=40)
        run = run_to_jsonl(write_log(server, "tenth", scaled(200_000), per_transaction=100))
        report("bulk: adpipe, peak memory at a tenth of the changes", run.peak_mb, "MB")
    with MySQL() as server:
        log = write_log(server, "oltp", scaled(600_000), per_transaction=1)
        compare("oltp", log, times_library=30, times_debezium=3)
        report("oltp: the server's raw dump", raw_dump(log), "changes/s")
