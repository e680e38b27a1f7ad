"""Runs a schedule of faults under live writes, then checks the queue against the source."""

import random
import time
from typing import NamedTuple

from adpipe.testing import canonical, replay, wait_until
from tests.chaos.faults import FAULTS, schedule
from tests.chaos.rig import Rig

_TIME_TO_SHOW = 30


class Timing(NamedTuple):
    fault: str
    #: Seconds from the fault's start until a monitor saw it.
    shown: float
    #: Seconds from its end until both supervisors were ready, with a lag under a second.
    recovered: float


class Outcome(NamedTuple):
    timings: list[Timing]
    changes: int
    messages: int


def run(folder, faults, seed, tell=lambda timing: None):
    chance, timings = random.Random(seed), []
    with Rig(folder, seed) as rig:
        with rig.writes:
            rig.settle()
            for name in schedule(faults, chance):
                timings.append(_inflict(name, rig, chance))
                tell(timings[-1])
        messages = rig.finish()
        _check(messages, rig.writes)
    for log in folder.glob("*/*.log"):
        assert "Traceback" not in log.read_text(), f"There is a traceback in {log}"
    return Outcome(timings, len(rig.writes.changes), len(messages))


def _inflict(name, rig, chance):
    rig.writes.wait_for_more(chance.randint(1, 20))
    with FAULTS[name][0](rig, chance) as symptom:
        began = time.monotonic()
        wait_until(symptom, _TIME_TO_SHOW, f"a sign of the fault: {name}")
        shown = time.monotonic() - began
    ended = time.monotonic()
    rig.settle()
    return Timing(name, shown, time.monotonic() - ended)


def _check(messages, writes):
    assert writes.changes
    ids = {}
    for message in messages:
        change = message["op"], message["key"]["code"], message["data"]["amount"]
        assert ids.setdefault(change, message["id"]) == message["id"], f"{change} has two ids"
    lost = set(writes.changes) - ids.keys()
    assert not lost, f"{len(lost)} changes are lost, such as {min(lost)}"
    assert list(ids) == writes.changes, "Changes first arrived out of order, or never committed"
    assert len(set(ids.values())) == len(ids), "Two changes share an id"
    numbers = [message["seq"] for message in messages]
    assert numbers == sorted(set(numbers)), "seq does not always grow"
    assert replay(messages)[writes.table] == sorted(writes.rows(), key=canonical)
