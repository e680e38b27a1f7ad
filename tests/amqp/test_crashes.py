"""A real pipeline from MySQL to RabbitMQ, under live writes, killed at random moments."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from adpipe.testing import Project
from adpipe.testing.live_writes import LiveWrites
from adpipe.testing.sink_contract import Target
from adpipe.testing.waiting import wait_until


@pytest.fixture
def writes(mysql, name):
    return LiveWrites(mysql, name, seed=2)


@pytest.fixture
def start(mysql, writes, tmp_path):
    def start(sink, **pipeline):
        source = {"type": "mysql", "url": mysql.url, "tables": [writes.table]}
        project = Project(tmp_path, source=source, sinks={"bus": sink}, **pipeline)
        project.run()
        return project

    return start


def wait_for_more(broker, queue, more):
    with broker.connect() as connection, connection.channel() as channel:

        def count():
            return channel.queue_declare(queue, passive=True).method.message_count

        wanted = count() + more
        wait_until(lambda: count() >= wanted, 120, "more messages in the queue")


def assert_nothing_lost(messages, writes):
    assert Target({}, messages=lambda: messages).copy(writes.table) == sorted(
        writes.rows(), key=lambda row: row["code"]
    )
    first_ids = {}
    for message in messages:
        change = message["op"], message["key"]["code"], message["data"]["amount"]
        assert first_ids.setdefault(change, message["id"]) == message["id"]
    assert list(first_ids) == writes.changes
    assert len(set(first_ids.values())) == len(first_ids)
    numbers = [message["seq"] for message in messages]
    assert numbers == sorted(set(numbers))


def test_kills_and_a_broker_crash_lose_nothing(broker, config, name, writes, start):
    project = start(config | {"pack": 3, "stream": {"name": f"{name}-stream"}})
    chance = random.Random(1)
    with writes:
        for attempt in range(5):
            with project.start() as run:
                wait_for_more(broker, name, chance.randrange(1, 150))
                if attempt == 2:
                    broker.kill()
                    broker.start()
                    wait_for_more(broker, name, chance.randrange(1, 150))
                run.kill()
    project.run()
    assert_nothing_lost(broker.messages(name), writes)


def test_with_one_in_flight_a_crash_repeats_at_most_one_event(broker, config, name, writes, start):
    project = start(config, max_in_flight=1)
    chance = random.Random(2)
    with writes:
        writes.wait_for_more(600)
    runs = []
    for _ in range(4):
        with project.start() as run:
            wait_for_more(broker, name, chance.randrange(3, 30))
            run.kill()
        runs.append(broker.messages(name, remove=True))
    project.run()
    runs.append(broker.messages(name))
    assert all(runs)
    assert_nothing_lost([message for run in runs for message in run], writes)

    seen = set()
    for run in runs:
        repeated = [message["op"] for message in run if message["id"] in seen]
        # A key change is one event, and two messages.
        assert len(repeated) <= 1 or repeated == ["delete", "write"]
        seen |= {message["id"] for message in run}


def test_a_small_full_queue_slows_the_pipeline_and_loses_nothing(
    broker, config, name, writes, start
):
    config["queues"] = {name: {"bind": ["#"], "arguments": {"x-max-length": 40}}}
    project = start(config)
    with writes:
        writes.wait_for_more(200)
    received = []
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(project.run)

        def drain_when_full():
            done = running.done()
            if done or broker.do("queue_declare", name, passive=True).method.message_count >= 40:
                received.extend(broker.messages(name, remove=True))
            return done

        wait_until(drain_when_full, 120, "the pipeline to finish")
        running.result()
    assert Target({}, messages=lambda: received).copy(writes.table) == sorted(
        writes.rows(), key=lambda row: row["code"]
    )
    arrived = {(m["op"], m["key"]["code"], m["data"]["amount"]) for m in received}
    assert arrived == set(writes.changes)
