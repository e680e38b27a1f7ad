"""Jobs: work that must happen inside a pipeline, in step with its stream.

A job is a generator function. It runs on the pipeline's thread, between transactions, and nothing
is dispatched until it yields; it may yield a number of seconds to stay away. What it returns, as
JSON, goes to the command that asked. If the pipeline reconnects or restarts, the function is
called afresh, with the progress that it last saved.
"""

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from adpipe.jobs.control import Control

Steps = Generator[float | None, None, Any]


class JobKind(NamedTuple):
    run: Callable[["Control"], Steps]
    #: Whether live changes should flow when the pipeline is started just for this job.
    follows_stream: bool = True
    #: Whether the job stays queued when the command that asked for it is interrupted.
    durable: bool = False


class Restart(Exception):
    """Raised by a job that has moved the checkpoint: the pipeline starts again from there."""
