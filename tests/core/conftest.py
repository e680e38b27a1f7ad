import pytest

from adpipe.testing import Project


class Shop:
    """A database with a table `ads`, and a pipeline that has already stored where it starts."""

    def __init__(self, mysql, name, folder):
        self.mysql, self.name, self.folder = mysql, name, folder
        self.ads = f"{name}.ads"
        mysql.execute(f"CREATE DATABASE {name}")
        self.sql("CREATE TABLE ads (id INT PRIMARY KEY, v VARCHAR(20))")

    def sql(self, *statements):
        self.mysql.execute(*statements, database=self.name)

    def insert(self, *ids):
        self.sql("INSERT INTO ads VALUES " + ", ".join(f"({key}, 'new')" for key in ids))

    def rows(self):
        return self.mysql.query("SELECT * FROM ads ORDER BY id", database=self.name)

    def project(self, handler=None, source=None, **pipeline):
        """`handler` is the body of a class that claims `ads`."""
        keys = {"type": "mysql", "url": self.mysql.url, "tables": [f"{self.name}.*"]}
        project = Project(self.folder, keys | (source or {}), name=self.name, **pipeline)
        if handler:
            self.write_handler(project, handler)
        project.run()
        return project

    def write_handler(self, project, body):
        head = f"""
        import json, pathlib, adpipe
        HERE = pathlib.Path(__file__).parent
        class Ads(adpipe.Handler):
            tables = ["{self.ads}"]"""
        project.write_handlers(head + body.replace("\n", "\n    "))


@pytest.fixture
def shop(mysql, name, tmp_path):
    return Shop(mysql, name, tmp_path)
