"""What every server shares: a private folder, loopback ports, and processes that never outlive us.

Each process leads its own group, so a terminal's Ctrl-C does not reach it and one signal ends its
children too. A guard process holds the other end of a pipe; when that closes, because of `stop` or
because this process died, the guard kills the groups that are left and removes the folder. Each
process names itself to the guard, so an interrupt in the middle of a start leaves none unknown.
"""

import os
import pwd
import random
import secrets
import signal
import socket
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from adpipe.testing.servers._install import Progress, ServerError, install

HOST = "127.0.0.1"
Command = Sequence[str | Path]

_GUARD = """
while read -r news group; do
  case $news in began) began="$began $group";; ended) ended="$ended $group";; esac
done
for group in $began; do
  case "$ended " in *" $group "*) ;; *) kill -s KILL -- "-$group";; esac
done
rm -rf "$0" || { sleep 1; rm -rf "$0"; }
"""
_GUARDED = 'echo "began $$" >&0; exec "$0" "$@" </dev/null'
_ports_given: set[int] = set()


def free_port() -> int:
    """Return an unused loopback port.

    It lies below the range that systems give to clients, so no client takes it during a restart.
    """
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        if port not in _ports_given:
            with socket.socket() as probe, suppress(OSError):
                probe.bind((HOST, port))
                _ports_given.add(port)
                return port


class Server(ABC):
    """A real server on loopback, in a temporary folder. Use it as a context manager."""

    specs: Sequence[str] = ()
    refuses_root = False
    start_timeout = 180.0
    folder: Path
    prefix: Path

    def __init__(self) -> None:
        self.host = HOST
        self.port = free_port()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._guard: subprocess.Popen[bytes] | None = None

    @property
    @abstractmethod
    def url(self) -> str:
        """What a config's `url` takes to reach this server."""

    @abstractmethod
    def _launch(self) -> None:
        """Spawn the processes, the main one last."""

    @abstractmethod
    def _probe(self) -> None:
        """Raise unless the server is ready for clients."""

    def _prepare(self) -> None:  # noqa: B027
        """Fill the new folder. Not called on a restart."""

    @property
    def pid(self) -> int:
        return self._processes[-1].pid

    @property
    def running(self) -> bool:
        return bool(self._processes) and self._processes[-1].poll() is None

    @property
    def log(self) -> Path:
        return self.folder / "server.log"

    def install(self, progress: Progress | None = None) -> None:
        """Put the server's programs in the cache, unless they are there."""
        self.prefix = install(self.specs, progress)

    def start(self, progress: Progress | None = None) -> Self:
        """Start the server and wait until it answers. After `kill` it keeps its port and data."""
        if self.running:
            return self
        try:
            if self._guard is None:
                self.install(progress)
                self._make_folder()
                self._prepare()
            self.kill()
            self._launch()
            self._wait_until_ready()
        except BaseException:
            self.stop()
            raise
        return self

    def kill(self) -> None:
        """Crash the server with SIGKILL. Its data stays, for `start` or `restart`."""
        for process in self._processes[::-1]:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            self._forget(process)

    def restart(self) -> Self:
        """Shut down cleanly if running, then start on the same port and data."""
        if self.running:
            self._shut_down()
        return self.start()

    def stop(self) -> None:
        """End the server and remove its data."""
        self.kill()
        if guard := self._guard:
            self._guard = None
            assert guard.stdin
            guard.stdin.close()
            # A forked child that still holds the pipe delays the guard until it exits.
            with suppress(subprocess.TimeoutExpired):
                guard.wait(30)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _shut_down(self) -> None:
        self._processes[-1].terminate()
        self._processes[-1].wait(self.start_timeout)

    def _make_folder(self) -> None:
        name = f"adpipe-{type(self).__name__.lower()}-{secrets.token_hex(5)}"
        self.folder = Path(tempfile.gettempdir(), name)
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env={"PATH": os.environ.get("PATH", os.defpath)},
            start_new_session=True,
        )
        self.folder.mkdir(mode=0o700)

    def _forget(self, process: subprocess.Popen[bytes]) -> None:
        self._processes.remove(process)
        assert self._guard and self._guard.stdin
        self._guard.stdin.write(f"ended {process.pid}\n".encode())

    def _spawn(
        self, command: Command, env: Mapping[str, str] | None = None
    ) -> subprocess.Popen[bytes]:
        """Start a program in the server's folder, with its output in the log."""
        account = pwd.getpwnam("nobody") if self.refuses_root and os.geteuid() == 0 else None
        if account:
            for path in (self.folder, *self.folder.rglob("*")):
                os.chown(path, account.pw_uid, account.pw_gid, follow_symlinks=False)
        assert self._guard
        with self.log.open("ab") as log:
            process = subprocess.Popen(
                ["/bin/sh", "-c", _GUARDED, *command],
                # Built afresh, so that the user's own settings for such a server do not apply.
                env={
                    "PATH": f"{self.prefix / 'bin'}:{os.environ.get('PATH', os.defpath)}",
                    "HOME": str(self.folder),
                    "TMPDIR": str(self.folder),
                    "LANG": "C.UTF-8",
                    **(env or {}),
                },
                cwd=self.folder,
                stdin=self._guard.stdin,
                stdout=log,
                stderr=log,
                start_new_session=True,
                user=account.pw_uid if account else None,
                group=account.pw_gid if account else None,
                extra_groups=[] if account else None,
            )
        self._processes.append(process)
        return process

    def _run(self, command: Command, env: Mapping[str, str] | None = None) -> None:
        """Run one of the server's tools to its end."""
        process = self._spawn(command, env)
        status = process.wait(self.start_timeout)
        self._forget(process)
        if status:
            raise self._failure(f"{Path(command[0]).name} exited with status {status}")

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + self.start_timeout
        while True:
            for process in self._processes:
                if process.poll() is not None:
                    raise self._failure(f"it exited with status {process.returncode} at start")
            try:
                return self._probe()
            except Exception as error:
                if time.monotonic() > deadline:
                    raise self._failure(f"not ready in {self.start_timeout:g} s: {error}") from None
            time.sleep(0.05)

    def _failure(self, what: str) -> ServerError:
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-30:])
        return ServerError(f"{type(self).__name__} failed: {what}. Its log ends:\n{tail}")
