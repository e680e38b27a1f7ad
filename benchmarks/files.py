"""The files source: a first run over a large folder, and a restart that must read no file."""

import os
import threading
from pathlib import Path

from watchdog.events import FileOpenedEvent, FileSystemEvent, FileSystemEventHandler
from watchdog.observers import Observer

from adpipe.testing import Project
from benchmarks.harness import Run, count_lines, measure_run, report, scaled, scratch


class _Opens(FileSystemEventHandler):
    """Asks the kernel which files any process opens, so that adpipe is not its own witness."""

    def __init__(self, last: Path) -> None:
        self.count = 0
        self.saw_last = threading.Event()
        self._last = last

    def dispatch(self, event: FileSystemEvent) -> None:
        if os.fsdecode(event.src_path) == str(self._last):
            self.saw_last.set()
        else:
            self.count += 1


def _count_opens(project: Project, root: Path) -> tuple[int, Run]:
    opens = _Opens(root / "last.tmp")
    observer = Observer()
    observer.schedule(opens, root, recursive=True, event_filter=[FileOpenedEvent])
    with observer:
        run = measure_run(project)
        (root / "last.tmp").write_bytes(b"")
        assert opens.saw_last.wait(60)
    return opens.count, run


def main() -> None:
    files = scaled(100_000)
    with scratch() as folder:
        root = folder / "root"
        for number in range(files):
            path = root / f"{number // 500}" / f"{number}.txt"
            if number % 500 == 0:
                path.parent.mkdir(parents=True)
            path.write_bytes(b"%d " % number * 100)
        source = {"type": "files", "path": str(root), "start": "earliest"}
        project = Project(folder / "project", source)

        first = measure_run(project)
        report(f"Files: first run over {files:,} files", files / first.seconds, "files/s")
        report("Files: its memory", first.peak_mb, "MB")
        opened, restart = _count_opens(project, root)
        report(f"Files: restart over {files:,} unchanged files", restart.seconds, "s")
        report("Files: of those, opened", opened, "files", at_most=0)
        assert count_lines(project.folder / "changes.jsonl") == files

        (root / "0/0.txt").write_bytes(b"changed")
        opened, _ = _count_opens(project, root)
        assert opened == 1, f"one changed file must show as one open, not {opened}"
