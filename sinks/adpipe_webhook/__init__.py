"""The `webhook` sink: one signed POST for each message."""

from adpipe_webhook.sink import WebhookSettings, WebhookSink

__all__ = ["WebhookSettings", "WebhookSink"]
