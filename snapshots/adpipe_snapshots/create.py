"""Takes a baseline: anchor it in the pipeline, plan its chunks, scan them, publish.

Every row is read after the barrier at the anchor, so it is at least as new as the anchor, and the
messages after the anchor restate whatever changed since. That holds however late a chunk is read,
which is why a baseline can be resumed.
"""

import hashlib
import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime

import msgspec

from adpipe.plugin import AdpipeError, Cursor, Position, Table, Unavailable, retrying
from adpipe.runtime import Config, Dispatcher, PipelineConfig, State, Throttle, run_job
from adpipe_snapshots.anchor import tell_folder
from adpipe_snapshots.chunk import Obsolete, Order
from adpipe_snapshots.manifest import Damaged, Manifest, new_id
from adpipe_snapshots.records import (
    Anchor,
    Plan,
    Records,
    Summary,
    Task,
    lease_of,
    location_of,
    settings_of,
    shelf_of,
)
from adpipe_snapshots.shelf import Baseline, read_part
from adpipe_snapshots.workers import Worker, hire

Show = Callable[[int, int | None], None]

#: Finding the cuts between chunks passes over every row too, but sends none of them.
_SPLIT_SPEEDUP = 10

log = logging.getLogger(__name__)


class Busy(AdpipeError):
    """Another process is taking a baseline of this pipeline."""


def create(
    config: Config,
    pipeline: str | None = None,
    *,
    restart: bool = False,
    show: Show = lambda done, expected: None,
) -> Manifest:
    """Take a baseline, or finish the interrupted one, and make it the latest."""
    with _taking(config, config.pipeline(pipeline)) as taker:
        return taker.take(show, restart=restart)


@contextmanager
def usable_baseline(
    config: Config,
    pipeline: str | None = None,
    *,
    newer_than: int | None = 0,
    show: Show = lambda done, expected: None,
) -> Iterator[Baseline]:
    """A baseline of what the handlers on disk make of the source, held against retention.

    It is the latest, if that is whole, current and has a `seq` above `newer_than`; with None it
    is always a new one. Unlike `create`, this works while the pipeline runs older handlers.
    """
    with ExitStack() as held:
        with _taking(config, config.pipeline(pipeline), patient=True) as taker:
            baseline = None
            if newer_than is not None and (latest := taker.current(newer_than)):
                try:
                    baseline = held.enter_context(taker.shelf.reading(latest))
                    baseline.verify()
                except AdpipeError as error:
                    log.warning("%s A new baseline is taken.", error.problem)
                    baseline = None
            if baseline is None:
                taken = taker.take(show, restart=newer_than != 0, any_handlers=True)
                baseline = held.enter_context(taker.shelf.reading(taken.id))
        yield baseline


@contextmanager
def _taking(config: Config, pipeline: PipelineConfig, patient: bool = False) -> Iterator["_Taker"]:
    with State(config) as state:
        lease = lease_of(state, pipeline.name)
        for tries in itertools.count():
            if lease.acquire():
                break
            holder = lease.holder()
            who = f"Process {holder['pid']} on {holder['host']}" if holder else "Another process"
            if not patient:
                raise Busy(f"{who} is taking a baseline of {pipeline.name}.", "Wait for it to end.")
            if not tries:
                log.info("%s is taking a baseline. Waiting for it.", who)
            time.sleep(0.5)
        with lease.kept():
            taker = _Taker(config, pipeline, Records(state, pipeline.name, lease), lease.check)
            with closing(taker.dispatcher.reader):
                yield taker


class _Taker:
    def __init__(
        self, config: Config, pipeline: PipelineConfig, records: Records, fence: Callable[[], None]
    ) -> None:
        self.shelf = shelf_of(pipeline)
        self.dispatcher = Dispatcher(pipeline, itertools.count())
        self._config = config
        self._pipeline = pipeline
        self._settings = settings_of(pipeline)
        self._records = records
        self._fence = fence
        self._versions = self.dispatcher.versions
        source = pipeline.source
        ingredients = (
            location_of(pipeline), source.type, source.settings.tables, self._versions,
            getattr(source.settings, "keys", None),
            [(handler.tables, handler.options) for handler in self.dispatcher.handlers],
        )  # fmt: skip
        self._recipe = hashlib.sha256(repr(ingredients).encode()).hexdigest()

    def current(self, newer_than: int) -> str | None:
        latest = self._records.latest()
        if latest and latest.seq > newer_than and latest.recipe == self._recipe:
            return None if self._records.is_superseded(latest) else latest.id
        return None

    def take(self, show: Show, restart: bool, any_handlers: bool = False) -> Manifest:
        retrying(attempts=self._settings.chunk_attempts)(self.shelf.storage.check_writable)
        with hire(self._settings) as workers:
            plan = None if restart else self._resumable()
            plan = plan or self._begin(any_handlers)
            try:
                tasks = self._scan(plan, self._checked_tasks(plan), workers, show)
                manifest = self._publish(plan, tasks)
            except (Obsolete, Damaged):
                self._records.forget_work()
                raise
            except (AdpipeError, KeyboardInterrupt):
                log.warning("The next `adpipe baseline create` resumes the baseline %s.", plan.id)
                raise
        self._prune()
        return manifest

    def _prune(self) -> None:
        try:
            self.shelf.prune(self._settings.keep, self._fence)
        except AdpipeError as error:
            log.warning("Old baselines are left for next time. %s", error)

    def _resumable(self) -> Plan | None:
        if (plan := self._records.plan()) is None:
            return None
        anchor = plan.anchor
        if plan.recipe != self._recipe or anchor.handlers != self._versions:
            why = "the handlers or the config have changed"
        elif anchor.timeline != self._records.pipeline.record().timeline:
            why = "the pipeline's position has been set"
        elif self._records.is_superseded(anchor):
            why = "a table has gone stale"
        elif time.time() - anchor.time > self._settings.resume_within:
            why = "it began longer ago than `resume_within`"
        else:
            log.info("Resuming the baseline %s.", plan.id)
            return plan
        log.info("The interrupted baseline %s is dropped, as %s.", plan.id, why)
        return None

    def _begin(self, any_handlers: bool) -> Plan:
        self._records.forget_work()
        self._prune()  # or the remains of attempts that keep failing would fill the store
        baseline = new_id()
        arguments = {"id": baseline, "handlers": self._versions}
        answer = run_job(self._config, self._pipeline.name, "anchor baseline", arguments)
        anchor = msgspec.convert(answer, Anchor)
        if anchor.handlers != self._versions and not any_handlers:
            raise AdpipeError(
                f"The pipeline runs the handler versions {anchor.handlers}, and the files have "
                f"{self._versions}, so its increments would not fit this baseline.",
                "Restart the pipeline first.",
            )
        self.dispatcher.reader.horizon = anchor.position
        plan, tasks = retrying(attempts=self._settings.chunk_attempts)(self._plan, baseline, anchor)
        for table, why in plan.left_out.items():
            log.warning("%s is left out of the baseline: %s.", table, why)
        self._records.begin(plan, tasks)
        return plan

    def _plan(self, baseline: str, anchor: Anchor) -> tuple[Plan, list[Task]]:
        tables, left_out = self.dispatcher.snapshot_tables()
        scanner, tasks = self.dispatcher.reader.scanner, list[Task]()
        rate, rows = self._pipeline.source.settings.scan.rows_per_second, self._settings.chunk_rows
        throttle = Throttle(rate and rate * _SPLIT_SPEEDUP)
        for table in tables:
            cuts: list[Cursor | None] = [None]
            for cut in scanner.split(table.name, rows):
                cuts.append(cut)
                time.sleep(throttle.delay(rows))
            for after, until in itertools.pairwise([*cuts, None]):
                tasks.append(Task(len(tasks), table.name, table.key, after, until))
        names = [table.name for table in tables]
        estimate = sum(scanner.estimate(name) or 0 for name in names)
        return Plan(baseline, anchor, self._recipe, names, left_out, estimate), tasks

    def _checked_tasks(self, plan: Plan) -> list[Task]:
        """The plan's tasks, once what an interrupted run wrote is known to be still there."""
        tasks = self._records.tasks()
        for task in tasks:
            for written in task.written:
                read_part(self.shelf.storage, plan.id, written.part)
        return tasks

    def _scan(self, plan: Plan, tasks: list[Task], workers: list[Worker], show: Show) -> list[Task]:
        waiting, stop = deque(task for task in tasks if not task.done), threading.Event()
        workers = workers[: len(waiting)]
        rate = self._pipeline.source.settings.scan.rows_per_second
        order = Order(
            self._config.path, self._config.text, self._pipeline.name, plan.id, plan.anchor.seq,
            plan.anchor.position, self._versions, rate and rate / max(1, len(workers)),
        )  # fmt: skip

        def attempt(worker: Worker, task: Task) -> Task:
            try:
                return worker.run(order, task, self._settings.chunk_timeout, stop)
            except AdpipeError as error:
                if not stop.is_set():
                    last_line = error.problem.splitlines()[-1]
                    log.warning("Chunk %d, of %s, failed: %s", task.number, task.table, last_line)
                raise

        def work(worker: Worker) -> None:
            persist = retrying(
                attempts=self._settings.chunk_attempts,
                first_wait=0.5,
                on=lambda error: isinstance(error, AdpipeError) and not isinstance(error, Obsolete),
                stop=stop,
            )
            with closing(worker):
                while not stop.is_set() and (task := _take(waiting)):
                    while not task.done and not stop.is_set():
                        task = persist(attempt, worker, task)
                        self._records.save(task)
                        tasks[task.number] = task

        with ThreadPoolExecutor(max(1, len(workers)), "baseline") as threads:
            try:
                working = {threads.submit(work, worker) for worker in workers}
                while working:
                    ended, working = wait(working, 0.25, FIRST_EXCEPTION)
                    for future in ended:
                        future.result()
                    show(sum(task.scanned for task in tasks), plan.estimate)
            finally:
                stop.set()
        return tasks

    def _publish(self, plan: Plan, tasks: list[Task]) -> Manifest:
        anchor, records, now = plan.anchor, self._records, time.time()
        schemas: dict[Table, int] = {}
        parts = [
            msgspec.structs.replace(one.part, schema=schemas.setdefault(one.schema, len(schemas)))
            for task in tasks
            for one in task.written
        ]
        manifest = Manifest(
            pipeline=self._pipeline.name, id=plan.id, seq=anchor.seq,
            started_at=datetime.fromtimestamp(anchor.time, UTC),
            created_at=datetime.fromtimestamp(now, UTC), source=self._pipeline.source.type,
            position=anchor.position, position_after=self._position_now(), handlers=self._versions,
            streams=anchor.streams, tables=plan.tables, left_out=plan.left_out,
            rows=sum(part.rows for part in parts), schemas=list(schemas), parts=parts,
        )  # fmt: skip
        as_latest = anchor.handlers == self._versions
        persist = retrying(attempts=self._settings.chunk_attempts)
        persist(tell_folder, self._pipeline, records)
        persist(self.shelf.publish, manifest, as_latest, self._fence)
        if as_latest:
            records.set_latest(
                Summary(
                    plan.id, anchor.seq, anchor.time, now, manifest.rows, anchor.stale_count,
                    self._recipe, self._replacements(anchor),
                )
            )  # fmt: skip
        records.forget_work()
        if records.is_superseded(anchor):
            log.warning("A table went stale during the baseline, so it is superseded already.")
        return manifest

    def _replacements(self, anchor: Anchor) -> int:
        earlier = self._records.latest()
        if earlier is None or not self._records.is_superseded(earlier):
            return 0
        early = anchor.time < (self._settings.next_after(earlier.started_at) or 0)
        return earlier.replacements + 1 if early else 0

    def _position_now(self) -> Position | None:
        """No scanned row is newer than this. Only a source with a log can tell."""
        if self._pipeline.source.cls.replays:
            with closing(self._pipeline.make_source()) as source, suppress(Unavailable):
                return source.locate("now")
        return None


def _take(waiting: deque[Task]) -> Task | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None
