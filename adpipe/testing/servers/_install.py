"""Install conda-forge builds into the user's cache.

An installation counts only once its marker file exists. It is made in place, because conda
packages have their prefix written into them, and under a lock, so processes may race for it.
"""

import asyncio
import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

Progress = Callable[[str], None]


class ServerError(RuntimeError):
    """A server could not be installed or started."""


def cache_folder() -> Path:
    if chosen := os.environ.get("ADPIPE_CACHE"):
        return Path(chosen).absolute()
    if os.geteuid() == 0:
        # Some servers refuse root and run as `nobody`, who cannot enter root's home.
        return Path("/var/cache/adpipe")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "adpipe"


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """Return the cache's folder of this name, calling `build` on it unless it is whole."""
    folder = cache_folder() / re.sub(r"[^\w.]+", "-", name)
    whole = folder.with_name(folder.name + ".whole")
    if whole.exists() and folder.exists():
        return folder
    with _locked(folder.with_name(folder.name + ".lock")):
        if not (whole.exists() and folder.exists()):
            whole.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            build(folder)
            whole.touch()
    return folder


def install(specs: Sequence[str], progress: Progress | None = None) -> Path:
    """Return a prefix that holds these conda-forge packages."""

    def build(prefix: Path) -> None:
        # On a thread, because the caller may be inside an event loop of its own.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, _fetch(specs, prefix, progress or (lambda _: None))).result()

    return cached("_".join(specs), build)


async def _fetch(specs: Sequence[str], prefix: Path, progress: Progress) -> None:
    try:
        import rattler
    except ImportError:
        raise ServerError(
            "Installing servers needs the demo extra: pip install 'adpipe[demo]'"
        ) from None
    wanted = " and ".join(specs)
    try:
        progress(f"finding {wanted} on conda-forge")
        records = await rattler.solve(
            ["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect()
        )
        megabytes = sum(record.size or 0 for record in records) // 1_000_000
        progress(f"downloading {len(records)} packages ({megabytes} MB) into {cache_folder()}")
        await rattler.install(
            records, prefix, cache_dir=cache_folder() / "packages", show_progress=False
        )
    except Exception as error:  # rattler's exceptions share no base class
        raise ServerError(f"Could not install {wanted} from conda-forge: {error}") from None


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("w")
    except OSError as error:
        raise ServerError(
            f"Cannot write to {path.parent}: {error.strerror}. Set ADPIPE_CACHE to another folder."
        ) from None
    with file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
