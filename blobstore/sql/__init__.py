"""The small SQL layer that the blob store and the log share."""

from blobstore.sql.database import Database, Index, Row, Session, Table
from blobstore.sql.settings import read_settings, write_settings

__all__ = ["Database", "Index", "Row", "Session", "Table", "read_settings", "write_settings"]
