"""A TCP proxy between two loopback ports, for making a connection misbehave."""

import math
import socket
import threading
from contextlib import suppress
from typing import Self
from urllib.parse import urlsplit

from adpipe.testing.servers import free_port

__all__ = ["Proxy"]

_HOST = "127.0.0.1"


class Proxy:
    """Forwards `port` to the loopback port `target`. Use it as a context manager."""

    def __init__(self, target: int) -> None:
        self.target = target
        self.port = free_port()
        self.accepted = 0
        self._flowing = {"requests": threading.Event(), "replies": threading.Event()}
        #: A stall holds the connections up to this number.
        self._last_stalled = math.inf
        self._lock = threading.Lock()
        self._sockets: set[socket.socket] = set()
        self._listener: socket.socket | None = None

    def url(self, direct: str) -> str:
        """Return a server's URL with this proxy's address in place of the server's."""
        parts = urlsplit(direct)
        account, at, _ = parts.netloc.rpartition("@")
        return parts._replace(netloc=f"{account}{at}{_HOST}:{self.port}").geturl()

    def stall(self, *, only_replies: bool = False, only_open: bool = False) -> None:
        """Hold all bytes, or only the server's. With `only_open`, new connections are spared."""
        self._last_stalled = self.accepted if only_open else math.inf
        self._flowing["replies"].clear()
        if not only_replies:
            self._flowing["requests"].clear()

    def cut(self) -> None:
        """Drop every connection, with any bytes held. New ones are still accepted."""
        with self._lock:
            for connection in self._sockets:
                _shut_down(connection)

    def refuse(self) -> None:
        """Drop every connection and refuse new ones."""
        with self._lock:
            listener, self._listener = self._listener, None
        if listener:
            self._acceptor.join()
            listener.close()
        self.cut()

    def resume(self) -> None:
        """Undo `stall` and `refuse`."""
        for direction in self._flowing.values():
            direction.set()
        if self._listener is None:
            self._listener = socket.create_server((_HOST, self.port))
            self._listener.settimeout(0.05)
            self._acceptor = threading.Thread(
                target=self._accept, args=[self._listener], daemon=True
            )
            self._acceptor.start()

    def point_at(self, target: int) -> None:
        """Drop every connection and forward new ones to another port, as a failover does."""
        self.target = target
        self.cut()

    def __enter__(self) -> Self:
        self.resume()
        return self

    def __exit__(self, *_: object) -> None:
        self.refuse()
        for direction in self._flowing.values():
            direction.set()

    def _accept(self, listener: socket.socket) -> None:
        while self._listener is listener:
            try:
                client, _ = listener.accept()
            except TimeoutError:
                continue
            self.accepted += 1
            try:
                server = socket.create_connection((_HOST, self.target))
            except OSError:
                client.close()
                continue
            with self._lock:
                self._sockets |= {client, server}
            connection = [client, server, self.accepted]
            threading.Thread(target=self._serve, args=connection, daemon=True).start()

    def _serve(self, client: socket.socket, server: socket.socket, number: int) -> None:
        back = [server, client, "replies", number]
        replies = threading.Thread(target=self._copy, args=back, daemon=True)
        replies.start()
        self._copy(client, server, "requests", number)
        replies.join()
        with self._lock, client, server:
            self._sockets -= {client, server}

    def _copy(
        self, source: socket.socket, sink: socket.socket, direction: str, number: int
    ) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                block = source.recv(65536)
                if number <= self._last_stalled:
                    self._flowing[direction].wait()
                if not block:
                    break
                sink.sendall(block)
        _shut_down(source)
        _shut_down(sink)


def _shut_down(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
