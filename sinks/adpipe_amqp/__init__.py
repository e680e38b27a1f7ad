"""The `amqp` sink, for RabbitMQ. `adpipe_amqp.stream` reads its stream back."""

from adpipe_amqp.settings import AmqpSettings
from adpipe_amqp.sink import AmqpSink

__all__ = ["AmqpSettings", "AmqpSink"]
