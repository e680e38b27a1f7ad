"""A folder as a table: one row for each file."""

from adpipe_files.settings import FilesSettings
from adpipe_files.source import FilesSource

__all__ = ["FilesSettings", "FilesSource"]
