"""Test kit: `Harness` for handlers, `Project` for whole pipelines.

`fixtures` has real servers for pytest; `source_contract` and `sink_contract` are for plugins.
"""

from adpipe.testing.harness import Harness
from adpipe.testing.project import Project
from adpipe.testing.replay import canonical, replay
from adpipe.testing.waiting import wait_until

__all__ = ["Harness", "Project", "canonical", "replay", "wait_until"]
