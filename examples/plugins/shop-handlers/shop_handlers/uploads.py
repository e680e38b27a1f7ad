"""A handler for a files source."""

import mimetypes

import adpipe


class Uploads(adpipe.Handler):
    """Publishes the media type and size of each file."""

    tables = ["files"]

    def on_write(self, event: adpipe.Event) -> adpipe.Output:
        media_type, _ = mimetypes.guess_type(event.row["path"])
        return event.message({"type": media_type, "size": event.row["size"]}, topic="uploads")

    on_update = on_delete = on_snapshot = on_write
