"""Loading a search index, against the engine's own client with ready-made documents."""

import json
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
import meilisearch
import opensearchpy

from adpipe.testing import Project
from adpipe.testing.servers import Meilisearch, MySQL, OpenSearch
from benchmarks import workload
from benchmarks.harness import measure_run, report, scaled, scratch

Documents = list[dict[str, Any]]

#: What docs/search.md advises for a large first load.
ROOMY = {"max_in_flight": 100_000, "max_in_flight_bytes": "128MiB"}

FAMILY = """
from adpipe_handlers import Document, Many, One

class Advertisers(Document):
    tables, related = ["family.advertisers"], {"ads": Many("family.ads", on="advertiser_id")}

    def document(self, row):
        return {"ads": len(row["ads"]), "clicks": sum(ad["clicks"] for ad in row["ads"])}

class Ads(Document):
    tables, related = ["family.ads"], {"by": One("family.advertisers", on="advertiser_id")}
"""


def opensearch_client(url: str, index: str, documents: Documents) -> None:
    """With refresh off, as adpipe has it, and requests of about the same size."""
    client = opensearchpy.OpenSearch(url, timeout=120)
    client.indices.create(index=index, body={"settings": {"refresh_interval": -1}})
    actions = ({"_id": document["id"], "_source": document} for document in documents)
    opensearchpy.helpers.bulk(client, actions, index=index, chunk_size=10_000)
    client.indices.refresh(index=index)


def meilisearch_client(url: str, index: str, documents: Documents) -> None:
    """It queues everything at once, and the server merges the tasks as it likes."""
    client = meilisearch.Client(url)
    tasks = client.index(index).add_documents_in_batches(documents, 50_000, primary_key="id")
    for task in tasks:
        assert client.wait_for_task(task.task_uid, 3_600_000).status == "succeeded"


def count(kind: str, url: str, index: str) -> int:
    if kind == "opensearch":
        httpx.post(f"{url}/{index}/_refresh", timeout=120)
        return int(httpx.get(f"{url}/{index}/_count").json()["count"])
    return int(httpx.get(f"{url}/indexes/{index}/stats").json()["numberOfDocuments"])


def fill(mysql: MySQL, keys: range) -> None:
    chance = random.Random(keys.start)
    with mysql.connect("search") as connection, connection.cursor() as cursor:
        for first in keys[::1000]:
            some = [workload.row(chance, key) for key in range(first, first + 1000)]
            cursor.executemany(f"INSERT INTO ads VALUES ({', '.join(['%s'] * 12)})", some)


def compare(
    mysql: MySQL, kind: str, url: str, client: Callable[[str, str, Documents], None], rows: int
) -> None:
    def project(folder: Path, index: str, start: str, **keys: Any) -> Project:
        source = {"type": "mysql", "url": mysql.url, "tables": ["search.ads"], "start": start}
        sink = {"type": kind, "url": url, "indexes": {index: {"topics": ["search.ads"]}}}
        return Project(folder / index, source, {"search": sink}, **keys)

    with scratch() as folder:
        rebuilt = project(folder, "rebuilt", "now")
        measure_run(rebuilt, "baseline", "create")
        lines = measure_run(rebuilt, "baseline", "cat").stdout.splitlines()
        documents = [json.loads(line)["data"] for line in lines]
        client(url, "warm-up", documents[: rows // 4])
        began = time.perf_counter()
        client(url, "client", documents)
        rate = rows / (time.perf_counter() - began)
        theirs = report(f"{kind}: its own client, {rows:,} documents", rate, "docs/s")

        # Each is a whole command, from its start to its exit.
        scanned = project(folder, "scanned", "snapshot")
        roomy = project(folder, "roomy", "snapshot", **ROOMY)
        for index, title, run in (
            ("rebuilt", "rebuild", measure_run(rebuilt, "rebuild", "search")),
            ("scanned", "start: snapshot", measure_run(scanned)),
            ("roomy", "snapshot, 100,000 in flight", measure_run(roomy)),
        ):
            assert count(kind, url, index) == count(kind, url, "client") == rows
            ours = report(f"{kind}: {title}", rows / run.seconds, "docs/s")
            share = 100 * ours / theirs
            # A pipeline's writes are kept small, so that a crash repeats little.
            target = 70 if index == "rebuilt" else None
            report(f"{kind}: {title}, of the client's rate", share, "%", target=target)
            report(f"{kind}: {title}, memory", run.peak_mb, "MB")
        run = measure_run(rebuilt, "verify", "search")
        report(f"{kind}: verify", rows / run.seconds, "rows/s")
        report(f"{kind}: verify, memory", run.peak_mb, "MB")


def large_family(mysql: MySQL, children: int) -> None:
    """One change to a row that has very many children, each of which shows it."""
    mysql.execute("CREATE DATABASE family")
    mysql.execute(
        "CREATE TABLE advertisers (id INT PRIMARY KEY, name TEXT)",
        "CREATE TABLE ads (id INT PRIMARY KEY, advertiser_id INT, clicks INT, KEY (advertiser_id))",
        "INSERT INTO advertisers VALUES (1, 'old')",
        f"SET cte_max_recursion_depth = {children}",
        "INSERT INTO ads WITH RECURSIVE n (i) AS "
        f"(SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {children}) SELECT i, 1, 2 FROM n",
        database="family",
    )
    with scratch() as folder:
        project = Project(folder, {"type": "mysql", "url": mysql.url}, handlers=FAMILY)
        measure_run(project)
        mysql.execute("UPDATE family.advertisers SET name = 'new'")
        run = measure_run(project)
        with (folder / "changes.jsonl").open() as file:
            assert json.loads(next(file))["data"] == {"ads": children, "clicks": 2 * children}
            assert sum(1 for _ in file) == children
    report(
        f"Document: a row with {children:,} children, refreshed", children / run.seconds, "docs/s"
    )
    report(f"Document: a row with {children:,} children, memory", run.peak_mb, "MB")


def main() -> None:
    few, many = scaled(100_000), scaled(300_000)  # Meilisearch indexes more slowly
    with MySQL() as mysql:
        mysql.execute("CREATE DATABASE search", "USE search", workload.TABLE)
        fill(mysql, range(few))
        with Meilisearch() as server:
            compare(mysql, "meilisearch", server.url, meilisearch_client, few)
        fill(mysql, range(few, many))
        with OpenSearch() as server:
            compare(mysql, "opensearch", server.url, opensearch_client, many)
        large_family(mysql, scaled(1_000_000))
