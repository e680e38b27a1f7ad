"""The `baseline` section of a pipeline."""

from datetime import UTC, datetime
from itertools import islice, pairwise

from cronsim import CronSim, CronSimError

from adpipe.settings import Count, Location, Settings, parse_duration


class BaselineSettings(Settings, frozen=True, kw_only=True):
    path: Location = "baselines"
    #: A duration, or a cron line in UTC.
    every: str | None = None
    keep: Count = 3

    def __post_init__(self) -> None:
        try:
            interval = self.interval
        except (ValueError, CronSimError):
            interval = 0
        if interval == 0:
            raise ValueError("`every` is neither a duration, such as 6h, nor a cron line")

    @property
    def interval(self) -> float | None:
        """The longest time between two scheduled baselines, in seconds."""
        if self.every is None:
            return None
        if not self._is_cron:
            return parse_duration(self.every)
        times = islice(CronSim(self.every, datetime.now(UTC)), 400)
        return max((later - earlier).total_seconds() for earlier, later in pairwise(times))

    def next_after(self, last: float) -> float | None:
        """When a baseline is due, given the time of the last one."""
        if self.every is None:
            return None
        if not self._is_cron:
            return last + parse_duration(self.every)
        return next(CronSim(self.every, datetime.fromtimestamp(last, UTC))).timestamp()

    @property
    def _is_cron(self) -> bool:
        return len((self.every or "").split()) >= 5
