"""examples/search, run as its README says."""

import shutil
from pathlib import Path

from click.testing import CliRunner

from adpipe.cli import command
from adpipe.testing import wait_until
from adpipe.testing.project import Process
from tests.search.engines import Meilisearch, OpenSearch

EXAMPLE = Path(__file__).parents[2] / "examples/search"


def test_ads_are_searchable_by_advertiser_and_keyword(
    mysql, opensearch, meilisearch, name, tmp_path, monkeypatch
):
    folder = shutil.copytree(EXAMPLE, tmp_path / "search")
    for file in ("schema.sql", "ads.py"):  # other tests have a database `shop` too
        (folder / file).write_text((folder / file).read_text().replace("shop", name))
    mysql.execute(*filter(str.strip, (folder / "schema.sql").read_text().split(";")))
    servers = {"MYSQL": mysql, "OPENSEARCH": opensearch, "MEILISEARCH": meilisearch}
    for variable, server in servers.items():
        monkeypatch.setenv(f"{variable}_URL", server.url)
    engines = OpenSearch(opensearch), Meilisearch(meilisearch)

    def adpipe(*arguments):
        return CliRunner().invoke(command(), [*arguments, "-c", folder / "adpipe.yaml"]).exit_code

    def wait_to_find(text, ids):
        for engine in engines:
            wait_until(lambda e=engine: e.documents("ads") and set(e.search("ads", text)) == ids)

    assert adpipe("doctor") == 0
    with Process(["run"], folder):
        wait_to_find("travel", {"1", "3"})
        mysql.execute(
            "UPDATE ads SET active = TRUE",
            "UPDATE advertisers SET name = 'Tailwind Bikes' WHERE id = 1",
            "DELETE FROM ad_keywords WHERE ad_id = 1",
            database=name,
        )
        wait_to_find("tailwind", {"1", "2"})
        wait_to_find("travel", {"3"})
        engines[0].delete("ads", "3")
        assert adpipe("verify", "opensearch") == 3
        assert adpipe("rebuild", "opensearch") == 0
        wait_to_find("travel", {"3"})
