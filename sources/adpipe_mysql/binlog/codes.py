"""The types of binlog events."""

from typing import Final

HEADER: Final = 19

QUERY: Final = 2
ROTATE: Final = 4
FORMAT_DESCRIPTION: Final = 15
XID: Final = 16
EXECUTE_LOAD_QUERY: Final = 18
TABLE_MAP: Final = 19
INCIDENT: Final = 26
HEARTBEAT: Final = 27
WRITE_ROWS: Final = 30
DELETE_ROWS: Final = 32
GTID: Final = 33
ANONYMOUS_GTID: Final = 34
PREVIOUS_GTIDS: Final = 35
XA_PREPARE: Final = 38
PAYLOAD: Final = 40
TAGGED_GTID: Final = 42
MARIADB_GTID: Final = 162
MARIADB_GTID_LIST: Final = 163
COMPRESSED_QUERY: Final = 165

OTHER_QUERIES: Final = frozenset({EXECUTE_LOAD_QUERY, COMPRESSED_QUERY})
#: The kind of change (see rows.py), whether the event has extra data, and whether it is compressed.
OTHER_ROWS: Final = {
    39: (3, True, False),
    **{23 + change: (change, False, False) for change in range(3)},
    **{166 + change: (change, False, True) for change in range(3)},
    **{169 + change: (change, True, True) for change in range(3)},
}
WITHOUT_EFFECT: Final = frozenset({
    3,  # the server stopped
    5, 13, 14,  # values for the next statement
    9, 11, 17,  # the file for a LOAD DATA statement
    28, 29, 160,  # comments
    36, 37,  # group replication's own records
    161, 164,  # MariaDB's checkpoint; the start of encryption, which the server undoes for us
})  # fmt: skip

#: A query event that says COMMIT.
COMMIT_EVENT: Final = bytes(4) + bytes([QUERY]) + bytes(HEADER - 5 + 14) + b"COMMIT"
