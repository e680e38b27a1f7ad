"""The faults. Each is a context manager that gives a test of its symptom, and lasts for its block.

A symptom is what a monitor sees over HTTP, and none is there when its fault begins.
"""

import signal
from contextlib import contextmanager, suppress
from functools import partial

import psutil

from adpipe.testing import wait_until
from tests.chaos.rig import PATIENCE

_LAG_THAT_SHOWS = 2


def _troubled(rig, *parts):
    def symptom():
        for node in rig.nodes:  # the lease may change hands meanwhile
            metrics = node.metrics()
            if any(metrics("trouble", part=part) for part in parts) and not node.ready():
                return True
        return False

    return symptom


def _lagging(rig):
    return any((node.metrics()("lag_seconds") or 0) > _LAG_THAT_SHOWS for node in rig.nodes)


def _unanswered(node):
    return node.get("/readyz", timeout=1)[0] is None


def _await_takeover(rig, delivering):
    successor = rig.standby
    wait_until(lambda: not successor.is_in("standby"), PATIENCE, "a takeover")
    if delivering:
        before = successor.metrics()("events_total") or 0
        successor.wait_for("events_total", lambda count: count > before)


@contextmanager
def kill_child(rig, chance):
    rig.holder.kill_child()
    yield lambda: rig.holder.get("/readyz")[0] == 503


@contextmanager
def kill_supervisor(rig, chance):
    rig.holder.process.kill()
    yield partial(_unanswered, rig.holder)
    rig.holder.start()


@contextmanager
def freeze_child(rig, chance):
    child = rig.holder.signal_child(signal.SIGSTOP)
    yield _troubled(rig, "process")
    _await_takeover(rig, delivering=chance.random() < 0.25)
    with suppress(psutil.NoSuchProcess):  # its supervisor kills it in the end
        child.resume()


@contextmanager
def freeze_machine(rig, chance):
    rig.holder.process.send_signal(signal.SIGSTOP)
    child = rig.holder.signal_child(signal.SIGSTOP)
    yield partial(_unanswered, rig.holder)
    _await_takeover(rig, delivering=chance.random() < 0.25)
    child.resume()
    rig.holder.process.send_signal(signal.SIGCONT)


@contextmanager
def delay_writes(rig, chance):
    """A frozen holder's last messages are let go once its successor has delivered newer ones."""
    rig.proxies["sink"].stall(only_open=True)
    yield partial(_lagging, rig)
    child = rig.holder.signal_child(signal.SIGSTOP)
    _await_takeover(rig, delivering=True)
    rig.proxies["sink"].resume()
    with suppress(psutil.NoSuchProcess):
        child.resume()


@contextmanager
def crash_mysql(rig, chance):
    rig.mysql.kill()
    yield _troubled(rig, "pipeline")
    rig.mysql.start()


@contextmanager
def crash_rabbitmq(rig, chance):
    rig.rabbitmq.kill()
    yield _troubled(rig, "sink bus")
    rig.rabbitmq.start()


@contextmanager
def memory_alarm(rig, chance):
    rig.rabbitmq.raise_memory_alarm()
    yield _troubled(rig, "sink bus")
    rig.rabbitmq.clear_memory_alarm()


@contextmanager
def stall(link, rig, chance):
    """What is held back is in the end delivered, or dropped, or its owner is killed."""
    proxy = rig.proxies[link]
    proxy.stall(only_replies=chance.random() < 0.5)
    yield _troubled(rig, "lease", "state") if link == "state" else partial(_lagging, rig)
    chance.choice([proxy.resume, proxy.cut, rig.holder.kill_child])()
    proxy.resume()


@contextmanager
def cut(link, rig, chance):
    parts = {"source": ["pipeline"], "sink": ["sink bus"], "state": ["state", "lease"]}
    rig.proxies[link].refuse()
    yield _troubled(rig, *parts[link])
    rig.proxies[link].resume()


@contextmanager
def unwritable_state(rig, chance):
    rig.set_state_read_only(True)
    yield _troubled(rig, "state", "lease")
    rig.set_state_read_only(False)


#: The others last until they are undone.
MENDED_BY_THE_SUPERVISOR = (kill_child, freeze_child)

#: Each fault, and its weight: those that take long are rarer.
FAULTS = {
    "SIGKILL of the child": (kill_child, 8),
    "SIGKILL of the supervisor": (kill_supervisor, 5),
    "SIGSTOP of the child, past the lease": (freeze_child, 3),
    "SIGSTOP of child and supervisor, past the lease": (freeze_machine, 3),
    "SIGSTOP, with messages delayed past the takeover": (delay_writes, 2),
    "MySQL crash": (crash_mysql, 2),
    "RabbitMQ crash": (crash_rabbitmq, 1),
    "RabbitMQ memory alarm": (memory_alarm, 2),
    "source connection stalled": (partial(stall, "source"), 2),
    "sink connection stalled": (partial(stall, "sink"), 3),
    "state connection stalled": (partial(stall, "state"), 2),
    "source connection cut": (partial(cut, "source"), 6),
    "sink connection cut": (partial(cut, "sink"), 6),
    "state connection cut": (partial(cut, "state"), 3),
    "state database unwritable": (unwritable_state, 4),
}


def schedule(count, chance):
    """The names of `count` faults, with every kind among them if there is room."""
    weights = [weight for _, weight in FAULTS.values()]
    names = chance.sample(list(FAULTS), min(count, len(FAULTS)))
    names += chance.choices(list(FAULTS), weights, k=count - len(names))
    chance.shuffle(names)
    return names
