import pytest

from adpipe.testing.source_contract import SourceContract, Subject


class TestMySQL(SourceContract):
    @pytest.fixture
    def subject(self, mysql, name):
        table = f"{name}.notes"
        mysql.execute(
            f"CREATE DATABASE {name} CHARACTER SET utf8mb4",
            f"CREATE TABLE {table} (id INT PRIMARY KEY, body TEXT)",
            f"CREATE TABLE {name}.other (id INT)",
        )
        upsert = f"INSERT INTO {table} VALUES (%s, %s) ON DUPLICATE KEY UPDATE body = VALUES(body)"
        return Subject(
            {"type": "mysql", "url": mysql.url, "tables": [table]},
            table,
            put=lambda number, text: mysql.query(upsert, [number, text]),
            remove=lambda number: mysql.query(f"DELETE FROM {table} WHERE id = %s", [number]),
            read=lambda: {row["id"]: row["body"] for row in mysql.query(f"SELECT * FROM {table}")},
            parse=lambda row: (row["id"], row["body"]),
            disturb=lambda: mysql.execute(f"INSERT INTO {name}.other VALUES (1)"),
        )
