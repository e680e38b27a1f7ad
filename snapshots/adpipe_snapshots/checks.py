"""What `doctor` says of a pipeline's baselines. The amqp sink checks its stream's retention."""

import time
from collections.abc import Iterator

from adpipe.plugin import AdpipeError, Finding
from adpipe.runtime import PipelineConfig, State
from adpipe_snapshots.manifest import TAKE_ANOTHER, Manifest
from adpipe_snapshots.records import Records, settings_of, shelf_of
from adpipe_snapshots.workers import hire


def findings(pipeline: PipelineConfig, offline: bool) -> Iterator[Finding]:
    settings = settings_of(pipeline)
    if settings.dask and "://" not in settings.path:
        yield Finding(
            "warning",
            f"Dask workers write baselines to the folder {settings.path}.",
            "Mount it on every worker, or make `baseline.path` an object store.",
        )
    if offline:
        return
    for check in (_check_shelf, _check_cluster):
        try:
            yield from check(pipeline)
        except AdpipeError as error:
            yield Finding("error", error.problem, error.cure)


def _check_shelf(pipeline: PipelineConfig) -> Iterator[Finding]:
    shelf = shelf_of(pipeline)
    shelf.storage.check_writable()
    if (latest := shelf.latest()) is None:
        yield Finding("ok", f"Baselines go to {shelf.where}; there is none yet.")
        return
    manifest, sizes = shelf.manifest(latest.id, latest.sha256), shelf.storage.sizes(latest.id)
    if manifest is None or any(sizes.get(part.file) != part.bytes for part in manifest.parts):
        yield Finding("error", f"The baseline {latest.id} is damaged.", TAKE_ANOTHER)
        return
    age, interval = time.time() - manifest.created_at.timestamp(), settings_of(pipeline).interval
    if why := shelf.why_superseded(manifest):
        yield Finding("warning", f"The baseline {latest.id} is superseded, as {why}.", TAKE_ANOTHER)
    elif not _is_known(pipeline, manifest):
        yield Finding(
            "warning",
            f"The state database does not know the baseline {latest.id}. If the state was lost, "
            "the changes since the baseline have a gap.",
            TAKE_ANOTHER,
        )
    elif interval and age > 2 * interval:
        yield Finding(
            "warning",
            f"The baseline {latest.id} is {age / 3600:.1f} hours old, so the schedule is not kept.",
            "Keep `adpipe run` running, and look in its log for the scheduled baseline's error.",
        )
    else:
        yield Finding("ok", f"The latest baseline is {latest.id}, of {manifest.rows:,} rows.")


def _is_known(pipeline: PipelineConfig, manifest: Manifest) -> bool:
    with State(pipeline) as state:
        return Records(state, pipeline.name).last_anchor() >= manifest.seq


def _check_cluster(pipeline: PipelineConfig) -> Iterator[Finding]:
    if (settings := settings_of(pipeline)).dask:
        with hire(settings):
            yield Finding("ok", f"The Dask scheduler at {settings.dask} answers.")
