"""Clears stale marks on the user's word, for a copy that adpipe cannot reach to repair."""

from adpipe.jobs import Steps
from adpipe.jobs.control import Control


def clear(control: Control) -> Steps:
    control.clear_stale(control.arguments["marks"])
    yield None
