import datetime
import ipaddress
import json
from itertools import islice

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from adpipe.testing.servers import RabbitMQ, free_port
from adpipe.testing.sink_driver import Changes


class Broker(RabbitMQ):
    """With a TLS port, and messages of at most 1 MiB."""

    def __init__(self, folder):
        self.tls_port = free_port()
        self.cert, self.key = self_signed(folder)
        super().__init__(
            [
                "max_message_size = 1048576",
                f"listeners.ssl.1 = 127.0.0.1:{self.tls_port}",
                f"ssl_options.cacertfile = {self.cert}",
                f"ssl_options.certfile = {self.cert}",
                f"ssl_options.keyfile = {self.key}",
            ]
        )

    def do(self, method, *arguments, **options):
        with self.connect() as connection:
            return getattr(connection.channel(), method)(*arguments, **options)

    def deliveries(self, queue, remove=False):
        """The method, properties and body of all that is in a queue."""
        with self.connect() as connection, connection.channel() as channel:
            count = channel.queue_declare(queue, passive=True).method.message_count
            channel.basic_qos(prefetch_count=count)  # what arrives meanwhile stays in the queue
            found = list(islice(channel.consume(queue), count))
            if found and remove:
                channel.basic_ack(found[-1][0].delivery_tag, multiple=True)
            return found

    def bodies(self, queue, remove=False):
        deliveries = self.deliveries(queue, remove)
        return [line for _, _, body in deliveries for line in body.split(b"\n")]

    def messages(self, queue, remove=False):
        return [json.loads(body) for body in self.bodies(queue, remove)]


def self_signed(folder):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "broker")])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(address, critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (folder / "cert.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return str(folder / "cert.pem"), str(folder / "key.pem")


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("tls")) as server:
        yield server


@pytest.fixture
def config(broker, name):
    """A sink with an exchange and a queue, both called `name`."""
    return {"type": "amqp", "url": broker.url, "exchange": name, "queues": {name: ["#"]}}


@pytest.fixture
def changes():
    return Changes("shop")
