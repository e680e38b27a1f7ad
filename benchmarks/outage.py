"""Memory while the broker is down for minutes under load, and the recovery once it is back."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from adpipe.testing import Project, wait_until
from adpipe.testing.servers import MySQL, RabbitMQ
from benchmarks.harness import SCALE, report, scratch

_OUTAGE_SECONDS = max(30, 180 * SCALE)
_FILLED_AFTER = 20
_ROWS, _PAUSE = 100, 0.1


def write(server: MySQL, stop: threading.Event) -> int:
    """About a thousand rows a second. Returns how many there are."""
    count = 0
    with server.connect("shop") as connection, connection.cursor() as cursor:
        while not stop.wait(_PAUSE):
            rows = ", ".join(f"({count + n}, REPEAT('x', 200))" for n in range(_ROWS))
            cursor.execute(f"INSERT INTO ads VALUES {rows}")
            count += _ROWS
    return count


def queued(broker: RabbitMQ) -> int:
    with broker.connect() as connection:
        return connection.channel().queue_declare("all", passive=True).method.message_count


def distinct_messages(broker: RabbitMQ) -> int:
    with broker.connect() as connection:
        deliveries = connection.channel().consume("all", auto_ack=True, inactivity_timeout=120)
        return len({next(deliveries)[1].message_id for _ in range(queued(broker))})


def main() -> None:
    stop = threading.Event()
    with MySQL() as server, RabbitMQ() as broker, scratch() as folder, ThreadPoolExecutor() as pool:
        server.execute("CREATE DATABASE shop", "CREATE TABLE shop.ads (id INT PRIMARY KEY, t TEXT)")
        sink = {"type": "amqp", "url": broker.url, "queues": {"all": ["#"]}}
        project = Project(folder, {"type": "mysql", "url": server.url}, {"bus": sink})
        with project.start() as run:
            run.wait_for_log("Stage: live")
            family = [psutil.Process(run.pid), *run.children()]

            def memory_after(seconds: float) -> float:
                time.sleep(seconds)
                return sum(member.memory_info().rss for member in family) / 1e6

            writing = pool.submit(write, server, stop)
            try:
                before = memory_after(10)
                broker.kill()
                early = memory_after(_FILLED_AFTER)
                peak = max(memory_after(1) for _ in range(round(_OUTAGE_SECONDS - _FILLED_AFTER)))
                lag = project.status()["lag"]
                broker.start()
                back_at = time.monotonic()
                wait_until(lambda: project.status()["lag"] < 3, 600, "the pipeline to catch up")
                recovery = time.monotonic() - back_at
            finally:
                stop.set()
            written = writing.result()
            wait_until(lambda: project.status()["lag"] == 0 and queued(broker) >= written)
            assert run.children() == family[1:], "the child was restarted"
            assert run.stop() == 0
        assert distinct_messages(broker) == written
    report("outage: memory before, supervisor and child", before, "MB")
    report(f"outage: memory after {_FILLED_AFTER} s", early, "MB", at_most=200)
    report(f"outage: growth from then to {_OUTAGE_SECONDS:.0f} s", peak - early, "MB", at_most=5)
    report("outage: lag at its end", lag, "s")
    report(f"outage: time to catch up; {written:,} changes in all, none lost", recovery, "s")
