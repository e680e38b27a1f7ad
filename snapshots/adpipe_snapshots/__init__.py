"""Baselines. `recover` gives a downstream the latest one, and then the changes since."""

from adpipe_snapshots.manifest import Damaged, Superseded
from adpipe_snapshots.recovery import recover

__all__ = ["Damaged", "Superseded", "recover"]
