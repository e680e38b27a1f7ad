"""Format 1. A released migration never changes; a new format adds a file beside this one."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from adpipe.state.tables import BYTES, KEY, NAME, SERIAL, TEXT

revision = "1"
down_revision = None


def _create(name: str, *columns: sa.Column[Any], optional: dict[str, Any], **required: Any) -> None:
    op.create_table(
        name,
        *columns,
        *(sa.Column(column, kind, nullable=False) for column, kind in required.items()),
        *(sa.Column(column, kind) for column, kind in optional.items()),
        sqlite_autoincrement=columns[0].name == "id",
        if_not_exists=True,  # MySQL keeps the tables of an interrupted migration
    )


def _key(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True)


def upgrade() -> None:
    _create(
        "adpipe_leases", _key("name", NAME), token=NAME, expires_at=sa.Double,
        optional={"holder": TEXT},
    )  # fmt: skip
    _create(
        "adpipe_pipelines", _key("name", NAME), reserved_seq=sa.BigInteger,
        stale_count=sa.BigInteger,
        optional={
            "source_type": NAME, "position": TEXT, "timeline": NAME, "handler_versions": TEXT,
            "report": TEXT,
        },
    )  # fmt: skip
    _create("adpipe_store", _key("scope", NAME), _key("key", KEY), value=BYTES, optional={})
    _create(
        "adpipe_stale", _key("id", SERIAL), pipeline=NAME, sink=NAME, table_name=TEXT, cause=NAME,
        reason=TEXT, vanished=sa.Boolean, since=sa.Double, optional={},
    )  # fmt: skip
    _create(
        "adpipe_dead_letters", _key("id", SERIAL),
        sa.Column("digest", NAME, nullable=False, unique=True), pipeline=NAME, letter=TEXT,
        optional={},
    )  # fmt: skip
    _create(
        "adpipe_jobs", _key("id", SERIAL), pipeline=NAME, kind=NAME,
        optional={
            "arguments": TEXT, "progress": TEXT, "result": TEXT, "error": TEXT,
            "ended_at": sa.Double, "asker": NAME,
        },
    )  # fmt: skip
