"""The exchange, queues and stream that a config asks for.

The stream is not bound to the exchange but published to by name. Bound, it would take every
message, so the broker could never report one that no queue takes; and it would collect the
messages of other pipelines that share the exchange.

A partitioned queue is a headers exchange in front of its partitions. adpipe computes each
message's partition, so no broker plugin is needed and a key never moves while the count stays.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from adpipe_amqp.link import Channel
from adpipe_amqp.settings import AmqpSettings, QueueSettings, StreamSettings

#: A message with this header goes to every partition.
ALL_PARTITIONS = "all-partitions"


def partition_header(count: int) -> str:
    return f"partition-of-{count}"


class Declaration(NamedTuple):
    kind: str  # "exchange" or "queue"
    name: str
    options: dict[str, Any]

    def make(self, channel: Channel, *, passive: bool = False) -> None:
        channel.call(f"{self.kind}_declare", self.name, passive=passive, **self.options)


def declarations(settings: AmqpSettings) -> Iterator[Declaration]:
    exchange = settings.full_exchange
    yield Declaration(
        "exchange", exchange.name, {"exchange_type": exchange.type, "durable": exchange.durable}
    )
    for name, queue in settings.full_queues.items():
        options = {"durable": True, "arguments": _queue_arguments(queue)}
        if queue.partitions is None:
            yield Declaration("queue", name, options)
            continue
        splitter = {"exchange_type": "headers", "durable": True, "internal": True}
        yield Declaration("exchange", _splitter(name), splitter)
        for number in range(queue.partitions):
            yield Declaration("queue", f"{name}.{number}", options)
    if stream := settings.stream:
        options = {"durable": True, "arguments": _stream_arguments(stream)}
        yield Declaration("queue", stream.name, options)


def declare(channel: Channel, settings: AmqpSettings) -> None:
    for declaration in declarations(settings):
        declaration.make(channel)
    exchange = settings.full_exchange.name
    for name, queue in settings.full_queues.items():
        for number in range(queue.partitions or 0):
            assert queue.partitions
            wanted = {partition_header(queue.partitions): number, ALL_PARTITIONS: True}
            arguments = {"x-match": "any", **wanted}
            channel.call("queue_bind", f"{name}.{number}", _splitter(name), "", arguments)
        for pattern in queue.bind:
            if queue.partitions:
                channel.call("exchange_bind", _splitter(name), exchange, pattern)
            else:
                channel.call("queue_bind", name, exchange, pattern)


def _splitter(queue: str) -> str:
    return f"{queue}.partitions"


def _queue_arguments(queue: QueueSettings) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    if queue.type:
        arguments["x-queue-type"] = queue.type
    if queue.partitions:
        arguments["x-single-active-consumer"] = True
    if queue.arguments.keys() & {"x-max-length", "x-max-length-bytes"}:
        arguments["x-overflow"] = "reject-publish"  # the broker's default drops messages silently
    return arguments | queue.arguments


def _stream_arguments(stream: StreamSettings) -> dict[str, Any]:
    limits = {
        "x-max-age": stream.max_age and f"{int(stream.max_age)}s",
        "x-max-length-bytes": stream.max_size,
        "x-stream-max-segment-size-bytes": stream.segment_size,
    }
    return {"x-queue-type": "stream"} | {name: limit for name, limit in limits.items() if limit}
