"""Whether a server can go on from a position, with nothing lost and nothing taken back."""

from msgspec.structs import replace

from adpipe.plugin import AdpipeError
from adpipe_mysql.connection import Connection
from adpipe_mysql.dump import RESCAN, purged
from adpipe_mysql.position import BinlogPosition, file_order, parse_gtids


def log_files(connection: Connection) -> dict[str, int]:
    """Their sizes by name, oldest first."""
    return {name: size for name, size, *_ in connection.query("SHOW BINARY LOGS")}


def resumable(connection: Connection, position: BinlogPosition) -> BinlogPosition:
    """`position` as this server must be asked for it: without GTIDs if it cannot use them."""
    if position.mariadb != connection.mariadb:
        kind = "MariaDB" if position.mariadb else "MySQL"
        raise AdpipeError(f"The position is in the log of a {kind}, not of {connection}.", RESCAN)
    files, whole, seen = log_files(connection), position.whole(), position.seen()
    end = connection.log_end()
    same_server = position.server == connection.identity()
    if whole is not None and seen is not None and connection.has_gtids():
        if absent := seen.minus(parse_gtids(end.gtid, connection.mariadb)):
            _refuse_unless_committing(connection, str(absent))
        if connection.mariadb:
            gone = connection.value("SELECT BINLOG_GTID_POS(%s, 4)", [next(iter(files))]) or ""
        else:
            gone = connection.value("SELECT @@gtid_purged")
        if lost := parse_gtids(gone, connection.mariadb).minus(whole):
            raise purged(connection, f"Gone are the transactions {lost}.")
        return position
    if not same_server:
        raise AdpipeError(
            f"{connection} (identity {connection.identity()}) is a different server from the one "
            f"that the position is from ({position.server or 'unknown'}), and without GTIDs a "
            "position means nothing on another server.",
            f"Point `url` at that server again, and turn on gtid_mode for failover. Or: {RESCAN}",
        )
    if file_order(position.file, position.offset) > file_order(end.file, end.offset):
        raise AdpipeError(
            f"The binlog of {connection} ends at {end.file}:{end.offset}, before the position "
            f"{position}: it was reset, or lost its end in a crash.",
            RESCAN,
        )
    if position.file not in files:
        raise purged(connection, f"It no longer has {position.file}.")
    return replace(position, gtids=None)


def _refuse_unless_committing(connection: Connection, absent: str) -> None:
    """MySQL logs a transaction before it counts it as executed, so one in flight is no loss."""
    if not connection.mariadb:
        owned = connection.value("SELECT @@global.gtid_owned")
        pending = parse_gtids(",".join(_without_threads(owned)), False)
        executed = parse_gtids(connection.value("SELECT @@global.gtid_executed"), False)
        absent = str(parse_gtids(absent, False).minus(pending).minus(executed))
    if absent:
        raise AdpipeError(
            f"{connection} (identity {connection.identity()}) lacks transactions that were "
            f"already delivered: {absent}.",
            "If it is a replica that is behind, let it catch up and start again. If a failover "
            f"or a crash lost them, the sinks now hold changes that the source does not. {RESCAN}",
        )


def _without_threads(owned: str) -> list[str]:
    """The GTIDs in a text such as "uuid:7#12:8#15"."""
    return [
        ":".join(part.partition("#")[0] for part in entry.split(":")) for entry in owned.split(",")
    ]
