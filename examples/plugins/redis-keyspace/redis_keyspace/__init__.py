"""An adpipe source for Redis keyspace notifications."""

from redis_keyspace.source import KeyspaceSource

__all__ = ["KeyspaceSource"]
