"""MongoDB collections as tables, followed through change streams."""

from adpipe_mongo.settings import MongoSettings
from adpipe_mongo.source import MongoSource

__all__ = ["MongoSettings", "MongoSource"]
