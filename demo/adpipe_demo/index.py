"""The demo's downstream: a search index that is just a dict, fed from the queue."""

import json
from typing import Any

Message = dict[str, Any]


class Index:
    def __init__(self) -> None:
        self.ads: dict[int, dict[str, Any]] = {}

    def apply(self, message: Message) -> None:
        if message["topic"] != "ads":
            return
        if message["op"] in ("write", "update"):
            self.ads[message["key"]["id"]] = message["data"]
        elif message["op"] == "delete":
            self.ads.pop(message["key"]["id"], None)


class Consumer:
    """Reads the queue `search`, and keeps the id of every message."""

    def __init__(self, connection: Any) -> None:
        self.ids: list[str] = []
        self._deliveries = connection.channel().consume(
            "search", auto_ack=True, inactivity_timeout=0.2
        )

    def take(self) -> Message | None:
        """The next message, or None after a moment of silence."""
        _, _, body = next(self._deliveries)
        if body is None:
            return None
        message: Message = json.loads(body)
        self.ids.append(message["id"])
        return message
