"""Change data capture with one small class per table."""

from adpipe.errors import Stop
from adpipe.events import Event, Message
from adpipe.handler import Handler, Output
from adpipe.values import JSON_NULL, Geometry, JsonNull

__all__ = ["JSON_NULL", "Event", "Geometry", "Handler", "JsonNull", "Message", "Output", "Stop"]
