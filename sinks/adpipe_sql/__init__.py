"""The `sql` sink: a copy of each topic as a table in SQLite, PostgreSQL or MySQL."""

from adpipe_sql.settings import SqlSettings
from adpipe_sql.sink import SqlSink

__all__ = ["SqlSettings", "SqlSink"]
