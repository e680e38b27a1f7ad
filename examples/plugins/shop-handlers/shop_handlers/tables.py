"""One handler for each table. The entry point `shop` brings them all."""

import adpipe


class Customers(adpipe.Handler):
    """Publishes customers without their contact details."""

    tables = ["*.customers"]

    def on_write(self, event: adpipe.Event) -> adpipe.Output:
        return event.message({"name": event.row["name"]}, topic="customers")

    def on_delete(self, event: adpipe.Event) -> adpipe.Output:
        return event.message(event.key, topic="customers")

    on_update = on_snapshot = on_write


class Orders(adpipe.Handler):
    """Publishes orders, and says when one is paid."""

    tables = ["*.orders"]

    def on_write(self, event: adpipe.Event) -> adpipe.Output:
        return event.message(topic="orders")

    def on_update(self, event: adpipe.Event) -> adpipe.Output:
        yield event.message(topic="orders")
        if "state" in (event.changed or ()) and event.row["state"] == "paid":
            currency = self.options.get("currency", "USD")
            yield event.notify("payments", {"total": event.row["total"], "currency": currency})

    on_delete = on_snapshot = on_write
