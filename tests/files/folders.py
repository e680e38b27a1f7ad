"""The folder as an oracle, read without adpipe."""

import hashlib
import os
from datetime import UTC, datetime
from pathlib import Path

from adpipe.testing.waiting import wait_until


def write(path, content="x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    return path


def listing(root):
    """The size, time and digest of each regular file, by path."""
    found = {}
    for directory, _, names in os.walk(root):
        for path in (Path(directory, name) for name in names):
            if path.is_file() and not path.is_symlink():
                seconds, rest = divmod(path.stat().st_mtime_ns, 10**9)
                mtime = datetime.fromtimestamp(seconds, UTC).replace(microsecond=rest // 1000)
                content = path.read_bytes()
                digest = hashlib.sha256(content).hexdigest()
                found[str(path.relative_to(root))] = len(content), mtime, digest
    return found


def replayed(changes):
    """The same, from events or from messages."""
    copy = {}
    for change in changes:
        if isinstance(change, dict):
            op, row = change["op"], change["data"]
            mtime = datetime.fromisoformat(row["mtime"])
        else:
            op, row, mtime = change.op, change.row, change.row["mtime"]
        if op == "delete":
            copy.pop(row["path"], None)
        else:
            copy[row["path"]] = row["size"], mtime, row["sha256"]
    return copy


def outline(events):
    return [(event.op, event.key["path"]) for event in events]


def read_until(driver, count, timeout=30):
    """The next `count` events, as soon as they come."""
    events = []
    wait_until(lambda: events.extend(driver.read().events) or len(events) >= count, timeout)
    return events
