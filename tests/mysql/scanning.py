"""What the tests of scans share."""

from contextlib import closing

import pytest

from adpipe.plugin import SourceContext
from adpipe_mysql.scanner import MySQLScanner
from adpipe_mysql.settings import MySQLSettings

OTHER_VERSIONS = [pytest.param(v, marks=pytest.mark.versions) for v in ("mysql_8_0", "mysql_9_6")]


def scanner_of(server, database, **settings):
    context = SourceContext("test", lambda table: table.startswith(f"{database}."))
    return closing(MySQLScanner(MySQLSettings(**{"url": server.url} | settings), context))


def scanned(scanner, table, limit=1000, **more):
    return [row for chunk in scanner.chunks(table, limit=limit, **more) for row in chunk.rows]


def create(server, database, *statements):
    """Run the statements in a new database, in a mode that lets odd values in."""
    server.execute(
        f"CREATE DATABASE {database} CHARACTER SET utf8mb4",
        f"USE {database}",
        "SET sql_mode = 'ALLOW_INVALID_DATES', time_zone = '+00:00'",
        *statements,
    )


def numbers(count):
    """A table `numbers` whose column `i` counts from 0."""
    digits = " UNION ALL ".join(f"SELECT {digit} AS d" for digit in range(10))
    places = range(len(str(count - 1)))
    total = " + ".join(f"t{place}.d * {10**place}" for place in places)
    tables = ", ".join(f"({digits}) t{place}" for place in places)
    return f"(SELECT {total} AS i FROM {tables} WHERE {total} < {count}) numbers"


def rows_read(server):
    """How many rows the server has stepped over since it started."""
    counters = ("Handler_read_next", "Handler_read_prev", "Handler_read_rnd_next")
    found = server.query("SHOW GLOBAL STATUS WHERE Variable_name IN %s", [counters])
    return sum(int(row["Value"]) for row in found)
