"""The OpenSearch sink, on the APIs that Elasticsearch shares."""

from adpipe_opensearch.sink import OpenSearchSink

__all__ = ["OpenSearchSink"]
