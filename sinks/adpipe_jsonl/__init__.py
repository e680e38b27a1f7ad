"""The `jsonl` sink: one message a line, to a file or to standard output."""

from adpipe_jsonl.sink import JsonlSettings, JsonlSink

__all__ = ["JsonlSettings", "JsonlSink"]
