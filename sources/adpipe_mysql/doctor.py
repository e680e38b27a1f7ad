"""What `adpipe doctor` says of a MySQL or MariaDB source: all that would go wrong later."""

from collections.abc import Callable, Iterator, Sequence

from adpipe.plugin import AdpipeError, Finding, Patterns, Position, SourceContext
from adpipe_mysql import checks
from adpipe_mysql.barrier import Barrier
from adpipe_mysql.catalog import Catalog, Shape
from adpipe_mysql.connection import DENIED, Connection, Refused, connect, connect_to, quote
from adpipe_mysql.position import BinlogPosition, parse_gtids
from adpipe_mysql.settings import MySQLSettings

_DAY = 86400
_ENOUGH_RETENTION = 3 * _DAY
_NAMES_SHOWN = 10
_RESCAN = (
    "Run `adpipe position set --now`, then `adpipe rebuild` or `adpipe verify --repair` for each "
    "sink."
)


def findings(
    settings: MySQLSettings,
    context: SourceContext,
    position: Position | None,
    server_id: int | None = None,
) -> Iterator[Finding]:
    """`server_id` is the one that the stream would read under."""
    with connect(settings) as connection:
        yield Finding("ok", f"Connected to {connection} as {checks.account(connection)}.")
        errors = list(checks.essentials(connection))
        yield from errors or [Finding("ok", "The log's settings and the grants are right.")]
        yield from _log(connection)
        yield from _server_id(connection, server_id or settings.server_id)
        yield from _tables(connection, settings, context.captures)
        if not errors and position is not None:
            yield _checkpoint(connection, BinlogPosition.load(position))
        yield from _other_hosts(connection, settings)
        if not errors and settings.scan.url:
            yield _scan_replica(connection, settings)


def _log(connection: Connection) -> Iterator[Finding]:
    expiry = "binlog_expire_logs_seconds"
    values = connection.variables(expiry, "sync_binlog", "binlog_expire_logs_auto_purge")
    seconds = int(values.get(expiry, 0))
    if 0 < seconds < _ENOUGH_RETENTION and values.get("binlog_expire_logs_auto_purge") != "OFF":
        yield Finding(
            "warning",
            f"The server keeps its log for only {seconds / 3600:.3g} hours. A pipeline that is "
            "down for longer cannot resume.",
            checks.set_globally(connection, expiry, 7 * _DAY),
        )
    if values["sync_binlog"] != "1":
        yield Finding(
            "warning",
            f"sync_binlog is {values['sync_binlog']}, so after a power cut the log may lack "
            "changes that the tables hold, or that were already delivered.",
            checks.set_globally(connection, "sync_binlog", 1),
        )


def _server_id(connection: Connection, server_id: int | None) -> Iterator[Finding]:
    taken = {connection.server_id: "the server itself"}
    renamed = not connection.mariadb and connection.version >= (8, 0, 22)
    try:
        for other, host, port, *_ in connection.query(
            "SHOW REPLICAS" if renamed else "SHOW SLAVE HOSTS"
        ):
            taken[other] = f"a replica or reader at {host}:{port}"
    except Refused as refusal:
        if refusal.code not in DENIED:  # MariaDB shows them to administrators only
            raise
    if server_id in taken:
        yield Finding(
            "error",
            f"The server id {server_id} is already that of {taken[server_id]}.",
            f"Set the source's `server_id` to a free number, such as {max(taken) % 2**31 + 1000}.",
        )


def _tables(
    connection: Connection, settings: MySQLSettings, captures: Callable[[str], bool]
) -> Iterator[Finding]:
    catalog = Catalog(connection, settings)
    names = [".".join(name) for name in catalog.names()]
    shapes = catalog.captured(captures)
    who = checks.account(connection)
    for setting, patterns in (("tables", settings.tables or ()), ("keys", settings.keys)):
        for pattern in patterns:
            if not pattern.startswith("!") and not any(
                map(Patterns([pattern]).__contains__, names)
            ):
                yield Finding(
                    "warning",
                    f"`{pattern}` under `{setting}` matches no table that {who} can see.",
                    "Write it as database.table, in the server's own upper and lower case, and "
                    "see that the account has SELECT on it.",
                )
    if not shapes:
        yield Finding("warning", "No table that exists now is captured.")
        return
    yield Finding("ok", f"Captured: {_listing([shape.table.name for shape in shapes])}.")
    for shape in shapes:
        yield from _key(shape)
        if shape.engine != "InnoDB":
            yield Finding(
                "warning",
                f"{shape.table.name} uses {shape.engine}, not InnoDB. A scan may hold up its "
                "writers, and a crash may leave it different from the log.",
                f"ALTER TABLE {shape.sql_name} ENGINE=InnoDB;",
            )
    yield from _unreadable(connection, shapes, who)
    yield from _filtered(connection, shapes)
    if not catalog.logs_cascades():
        yield from _cascades(catalog, shapes)


def _key(shape: Shape) -> Iterator[Finding]:
    name, key = shape.table.name, shape.table.key
    if not key:
        yield Finding(
            "warning",
            f"{name} has no primary key. It is streamed, but left out of scans and keyed sinks.",
            f"ALTER TABLE {shape.sql_name} ADD PRIMARY KEY (...); or name its unique columns "
            "under the source's `keys`.",
        )
    elif unknown := [column for column in key if column not in shape.fields]:
        yield Finding(
            "error",
            f"`keys` names {', '.join(unknown)}, which {name} does not have.",
            f"Choose from: {', '.join(shape.fields)}.",
        )
    elif not any(set(index.columns) <= set(key) for index in shape.unique):
        yield Finding(
            "warning",
            f"No unique index backs the `keys` of {name}. Rows that share a key overwrite each "
            "other downstream, and a scan may be slow.",
            f"ALTER TABLE {shape.sql_name} ADD UNIQUE ({', '.join(map(quote, key))});",
        )


def _unreadable(connection: Connection, shapes: list[Shape], who: str) -> Iterator[Finding]:
    for shape in shapes:
        try:
            connection.query(f"SELECT * FROM {shape.sql_name} LIMIT 0")
        except Refused as refusal:
            if refusal.code not in DENIED:
                raise
            yield Finding(
                "error",
                f"{who} cannot read all of {shape.table.name}, so it cannot be scanned.",
                f"GRANT SELECT ON {shape.sql_name} TO {who};",
            )


def _filtered(connection: Connection, shapes: list[Shape]) -> Iterator[Finding]:
    try:
        only, never = connection.log_filters()
    except Refused as refusal:
        if refusal.code not in DENIED:
            raise
        return
    for database in sorted({shape.table.database or "" for shape in shapes}):
        if database not in only if only else database in never:
            yield Finding(
                "error",
                f"The server leaves the database {database} out of its log.",
                "Remove binlog_do_db and binlog_ignore_db from my.cnf, and restart the server.",
            )


def _cascades(catalog: Catalog, shapes: list[Shape]) -> Iterator[Finding]:
    captured = {shape.table.name: shape for shape in shapes}
    for cascade in catalog.cascades():
        if cascade.child in captured:
            rules = (("DELETE", cascade.on_delete), ("UPDATE", cascade.on_update))
            spelt = " ".join(f"ON {change} {rule}" for change, rule in rules if rule)
            yield Finding(
                "warning",
                f"The foreign key {cascade.name} of {cascade.child} has {spelt}. The server does "
                f"not log what that changes, so such a change to {cascade.parent} marks "
                f"{cascade.child} stale.",
                "Change the child rows in the application first, or use MySQL 9.6 or later "
                "without innodb_native_foreign_keys.",
            )


def _checkpoint(connection: Connection, position: BinlogPosition) -> Finding:
    problem = _why_not_resumable(connection, position)
    if problem:
        return Finding("error", f"The checkpoint {position} cannot be resumed: {problem}.", _RESCAN)
    return Finding("ok", f"The log still holds the checkpoint {position}.")


def _why_not_resumable(connection: Connection, position: BinlogPosition) -> str | None:
    if position.mariadb != connection.mariadb:
        return "it is from another kind of server"
    files = {name: size for name, size, *_ in connection.query("SHOW BINARY LOGS")}
    whole = position.whole()
    if whole is not None and connection.has_gtids():
        if connection.mariadb:
            purged = connection.value("SELECT BINLOG_GTID_POS(%s, 4)", [next(iter(files))]) or ""
        else:
            purged = connection.value("SELECT @@gtid_purged")
        if lost := parse_gtids(purged, connection.mariadb).minus(whole):
            return f"the server has purged {lost}"
        if absent := whole.minus(parse_gtids(connection.log_end().gtid, connection.mariadb)):
            return f"the server lacks {absent}, which was delivered"
    elif position.server and position.server != connection.identity():
        return "it is from another server, and there are no GTIDs"
    elif position.file not in files:
        return f"the server has purged {position.file}"
    elif position.offset > files[position.file]:
        return f"{position.file} is now shorter than that"
    return None


def _other_hosts(primary: Connection, settings: MySQLSettings) -> Iterator[Finding]:
    others = [address for address in settings.login().addresses if address != primary.address]
    if others and not primary.has_gtids():
        yield _needs_gtids(primary)
    for address in others:
        try:
            with connect_to(settings, address) as other:
                flaws = list(_unfit_to_take_over(other, primary))
        except AdpipeError as error:
            flaws = [Finding("warning", error.problem, error.cure)]
        for flaw in flaws:
            yield Finding("warning", f"{address} could not take over. {flaw.text}", flaw.fix)
        if not flaws:
            yield Finding("ok", f"{address} could take over.")


def _unfit_to_take_over(other: Connection, primary: Connection) -> Iterator[Finding]:
    yield from checks.essentials(other)
    if primary.has_gtids() and not other.has_gtids():
        yield _needs_gtids(other)
    if not other.replicates():
        yield Finding("warning", "It is not replicating.", "START REPLICA;")
    elif other.writable():
        fix = checks.set_globally(other, "read_only", "ON")
        yield Finding("warning", "It accepts writes, so it may drift from the primary.", fix)


def _needs_gtids(connection: Connection) -> Finding:
    steps = [("enforce_gtid_consistency", "ON")]
    steps += [("gtid_mode", mode) for mode in ("OFF_PERMISSIVE", "ON_PERMISSIVE", "ON")]
    return Finding(
        "warning",
        f"{connection} has no GTIDs, without which a pipeline cannot move to another host.",
        "Run each on every server before the next: "
        + " ".join(checks.set_globally(connection, *step) for step in steps),
    )


def _scan_replica(source: Connection, settings: MySQLSettings) -> Finding:
    file, offset, gtids = source.log_end()
    now = BinlogPosition(
        file=file,
        offset=offset,
        server=source.identity(),
        mariadb=source.mariadb,
        gtids=gtids if source.has_gtids() else None,
    )
    try:
        with connect(settings, replica=True) as replica:
            Barrier(replica, min(settings.timeout, 5)).wait(now)
    except AdpipeError as error:
        return Finding("error", f"`scan.url` cannot serve scans. {error.problem}", error.cure)
    return Finding("ok", f"Scans read {replica}, which keeps up with the source.")


def _listing(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
