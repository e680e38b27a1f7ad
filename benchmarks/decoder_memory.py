"""Memory does not grow with a transaction, plain, compressed or XA, nor much with the tables."""

from adpipe.testing.servers import MySQL
from benchmarks.harness import Log, report, run_to_jsonl, scaled

_LIMIT_MB = 200
_MARGIN_MB = 15
_TABLE = "CREATE TABLE ads (id INT PRIMARY KEY, title VARCHAR(100), bid DECIMAL(10,4), body TEXT)"
_AROUND = {
    "plain": ([], []),
    "compressed": (["SET binlog_transaction_compression = ON"], []),
    "XA": (["XA START 'big'"], ["XA END 'big'", "XA PREPARE 'big'", "XA COMMIT 'big'"]),
}


def _logged(server: MySQL, database: str, changes: int, *statements: str) -> Log:
    server.execute(f"CREATE DATABASE {database}", "FLUSH BINARY LOGS")
    (end,) = server.query("SHOW BINARY LOG STATUS")
    server.execute(*statements, database=database)
    return Log(server, database, changes, end["File"], end["Position"])


def _transaction(server: MySQL, kind: str, rows: int) -> float:
    # Hashes, so that the compressed event is large too.
    insert = (
        "INSERT INTO ads WITH RECURSIVE n (i) AS"
        f" (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {rows})"
        " SELECT i, MD5(i), i / 7, SHA2(i, 512) FROM n"
    )
    before, after = _AROUND[kind]
    setup = [_TABLE, f"SET cte_max_recursion_depth = {rows}"]
    log = _logged(server, f"{kind}_{rows}", rows, *setup, *before, insert, *after)
    peak = run_to_jsonl(log).peak_mb
    server.execute(f"DROP DATABASE {log.database}")
    return peak


def _tables(server: MySQL, count: int, changes: int) -> float:
    """Each table has a shape of its own, which is the costly way."""
    names = [f"t{index}" for index in range(count)]
    creates = [
        f"CREATE TABLE {name} (id INT AUTO_INCREMENT PRIMARY KEY, "
        + ", ".join(f"{name}_{column} VARCHAR(20) DEFAULT 'text'" for column in range(11))
        + ") ENGINE=MyISAM"  # quicker to make
        for name in names
    ]
    inserts = [f"INSERT INTO {names[index % count]} () VALUES ()" for index in range(changes)]
    log = _logged(server, f"tables_{count}", changes, *creates, *inserts)
    return run_to_jsonl(log, tables=[f"{log.database}.*"]).peak_mb


def main() -> None:
    rows, tables = scaled(1_000_000), scaled(5000, 100)
    with MySQL() as server:
        for kind in _AROUND:
            small, large = (_transaction(server, kind, count) for count in (rows // 10, rows))
            name = f"One {kind} transaction of {rows:,} rows"
            report(f"{name}: resident", large, "MB", at_most=_LIMIT_MB)
            report(f"{name}: more than a tenth", large - small, "MB", at_most=_MARGIN_MB)
        few, many = (_tables(server, count, 4 * tables) for count in (10, tables))
        report(f"{tables:,} tables: resident", many, "MB", at_most=_LIMIT_MB)
        report(f"{tables:,} tables: more than ten tables", many - few, "MB")
