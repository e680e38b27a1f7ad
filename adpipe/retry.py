"""The one retry policy: exponential backoff with jitter, for faults that pass."""

import logging
import threading
from collections.abc import Callable

import tenacity

from adpipe.errors import Unavailable

LONGEST_WAIT = 10.0

log = logging.getLogger(__name__)


def backoff(failures: int, first: float = 0.1) -> float:
    """Seconds to wait after this many failures in a row."""
    state = tenacity.RetryCallState(tenacity.Retrying(), None, (), {})
    state.attempt_number = failures
    return tenacity.wait_exponential_jitter(first, max(first, LONGEST_WAIT), jitter=first)(state)


def retrying(
    *,
    attempts: int | None = None,
    first_wait: float = 0.1,
    on: Callable[[BaseException], bool] = lambda error: isinstance(error, Unavailable),
    stop: threading.Event | None = None,
) -> tenacity.Retrying:
    """Call it with a function: `retrying(attempts=5)(send, batch)`.

    The last error is raised once `attempts` are used up or `stop` is set. An error whose
    `retry_after` attribute is a number of seconds is waited for at least that long.
    """
    stop = stop or threading.Event()

    def wait(state: tenacity.RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        seconds = max(backoff(state.attempt_number, first_wait), getattr(error, "retry_after", 0))
        log.debug("Trying again in %.1f s after: %s", seconds, error)
        return seconds

    def sleep(seconds: float) -> None:
        stop.wait(seconds)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(on),
        wait=wait,
        stop=lambda state: stop.is_set() or state.attempt_number == attempts,
        sleep=sleep,
        reraise=True,
    )
