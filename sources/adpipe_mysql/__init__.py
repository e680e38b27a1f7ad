"""The MySQL and MariaDB source."""

from adpipe_mysql.source import MySQLSource

__all__ = ["MySQLSource"]
