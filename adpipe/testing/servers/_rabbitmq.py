"""RabbitMQ, with an Erlang port mapper of its own."""

import socket
from collections.abc import Sequence
from typing import Any

from adpipe.testing.servers._base import Server, free_port

_NO_BUSY_WAIT = "+sbwt none +sbwtdcpu none +sbwtdio none"
_ON_LOOPBACK = "-kernel inet_dist_use_interface {127,0,0,1}"


class RabbitMQ(Server):
    """RabbitMQ with the account guest:guest. `config` holds further lines of rabbitmq.conf."""

    specs = ["rabbitmq-server=4.2"]

    def __init__(self, config: Sequence[str] = ()) -> None:
        super().__init__()
        self.config = list(config)
        self._epmd_port = free_port()
        self._distribution_port = free_port()

    @property
    def url(self) -> str:
        return f"amqp://guest:guest@{self.host}:{self.port}/"

    def connect(self) -> Any:
        """Return a blocking pika connection that needs no heartbeats."""
        import warnings

        import pika

        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return pika.BlockingConnection(pika.URLParameters(f"{self.url}?heartbeat=0"))

    def ctl(self, *arguments: str) -> None:
        """Run rabbitmqctl against this broker."""
        self._run([self.prefix / "lib/rabbitmq/sbin/rabbitmqctl", *arguments], self._environment())

    def raise_memory_alarm(self) -> None:
        """Make the broker block every publisher."""
        self.ctl("set_vm_memory_high_watermark", "absolute", "1")

    def clear_memory_alarm(self) -> None:
        self.ctl("set_vm_memory_high_watermark", "0.6")

    def _environment(self) -> dict[str, str]:
        return {
            "ERL_EPMD_ADDRESS": self.host,
            "ERL_EPMD_PORT": str(self._epmd_port),
            "RABBITMQ_NODENAME": f"adpipe{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(self._distribution_port),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "absent.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder),
            "RABBITMQ_LOGS": "-",
            # The start script then execs the VM, so `pid` is the broker itself.
            "RUNNING_UNDER_SYSTEMD": "true",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": (
                f"{_NO_BUSY_WAIT} {_ON_LOOPBACK} -start_epmd false"
            ),
            "RABBITMQ_CTL_ERL_ARGS": f"{_NO_BUSY_WAIT} {_ON_LOOPBACK} -start_epmd false",
        }

    def _launch(self) -> None:
        lines = [
            f"listeners.tcp.1 = {self.host}:{self.port}",
            f"distribution.listener.interface = {self.host}",
            *self.config,
        ]
        (self.folder / "rabbitmq.conf").write_text("\n".join(lines) + "\n")
        (self.folder / "plugins").write_text("[].\n")
        self._spawn([self.prefix / "bin/epmd"], self._environment())
        self._spawn([self.prefix / "lib/rabbitmq/sbin/rabbitmq-server"], self._environment())

    def _probe(self) -> None:
        with socket.create_connection((self.host, self.port), timeout=5) as connection:
            connection.sendall(b"AMQP\x00\x00\x09\x01")
            if not connection.recv(1):
                raise ConnectionError("the broker sent no greeting")
