"""The Meilisearch sink."""

from adpipe_meilisearch.sink import MeilisearchSink

__all__ = ["MeilisearchSink"]
