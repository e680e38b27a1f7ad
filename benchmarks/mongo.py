"""The MongoDB pipeline against a bare pymongo loop over the same stretch of oplog."""

import itertools
import random
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from bson import Decimal128, ObjectId
from pymongo import DeleteOne, InsertOne, UpdateOne
from pymongo.collection import Collection

from adpipe.testing import Project
from adpipe.testing.servers import MongoDB
from benchmarks.harness import HANDLER, count_lines, measure_run, report, scaled, scratch

Ads = Collection[dict[str, Any]]
_IMAGES = {"changeStreamPreAndPostImages": {"enabled": True}}


def _ad(chance: random.Random) -> dict[str, Any]:
    return {
        "_id": ObjectId(),
        "campaign_id": chance.randrange(10_000),
        "title": f"Offer {chance.random()} for the season",
        "url": f"https://example.com/ads/{chance.getrandbits(64):x}",
        "bid": Decimal128(f"{chance.randrange(1, 99_999) / 10_000:.4f}"),
        "score": chance.random(),
        "state": chance.choice(["draft", "active", "paused"]),
        "targeting": {"countries": ["DE", "FR"], "age": [18, 65]},
        "created_at": datetime.now(UTC),
    }


def _inserts(ads: Ads, changes: int) -> None:
    chance = random.Random(1)
    for _ in range(changes // 1000):
        ads.insert_many(_ad(chance) for _ in range(1000))


def _mixed(ads: Ads, changes: int) -> None:
    """Half inserts, four tenths updates and a tenth deletes, which spare the updated documents."""
    chance = random.Random(1)
    for _ in range(changes // 1000):
        new = [_ad(chance) for _ in range(500)]
        ads.bulk_write([
            *map(InsertOne, new),
            *(UpdateOne({"_id": ad["_id"]}, {"$inc": {"score": 1}}) for ad in new[:400]),
            *(DeleteOne({"_id": ad["_id"]}) for ad in new[400:]),
        ])  # fmt: skip


def _compare(
    server: MongoDB, name: str, write: Callable[[Ads, int], None], images: bool, **watch: str
) -> None:
    """`watch` makes the bare loop fetch what the pipeline delivers: whole documents."""
    changes = scaled(200_000)
    with server.connect() as client, scratch() as folder:
        options: dict[str, Any] = _IMAGES if images else {}
        ads = client.shop.create_collection("ads", **options)
        project = Project(folder, {"type": "mongo", "url": server.url}, handlers=HANDLER)
        project.run()
        start_up = measure_run(project).seconds
        with client.watch() as stream:
            token = stream.resume_token
        write(ads, changes)

        began = time.perf_counter()
        with client.watch(start_after=token, **watch) as stream:  # type: ignore[arg-type]
            for _ in itertools.islice(stream, changes):
                pass
        bare = changes / (time.perf_counter() - began)
        run = measure_run(project)
        assert count_lines(folder / "changes.jsonl") == changes
        client.drop_database("shop")
    report(f"MongoDB, {name}: bare pymongo loop", bare, "changes/s")
    speed = changes / (run.seconds - start_up)
    report(f"MongoDB, {name}: pipeline to jsonl, less start-up", speed, "changes/s")
    report(f"MongoDB, {name}: pipeline against bare", 100 * speed / bare, "%", target=70)
    report(f"MongoDB, {name}: pipeline's CPU time", 1e6 * run.cpu_seconds / changes, "µs/change")
    report(f"MongoDB, {name}: pipeline's memory", run.peak_mb, "MB")


def main() -> None:
    with MongoDB() as server:
        _compare(server, "inserts", _inserts, images=False)
        _compare(server, "mixed", _mixed, images=False, full_document="updateLookup")
        _compare(
            server, "mixed with images", _mixed, images=True,
            full_document="whenAvailable", full_document_before_change="whenAvailable",
        )  # fmt: skip
