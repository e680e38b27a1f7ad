"""A small shop under random writes, and its documents as a SQL join gives them."""

import json
import random
import threading
from contextlib import suppress

import pymysql

from adpipe.testing import Project, wait_until

TABLES = [
    "advertisers (id INT PRIMARY KEY, name TEXT)",
    "ads (id INT PRIMARY KEY, advertiser_id INT, title TEXT, bid DOUBLE, KEY (advertiser_id))",
    "photos (id INT PRIMARY KEY, ad_id INT, url TEXT, KEY (ad_id))",
    "keywords (id INT PRIMARY KEY, word TEXT)",
    "ad_keywords (ad_id INT, keyword_id INT, PRIMARY KEY (ad_id, keyword_id), KEY (keyword_id))",
]

HANDLER = """
from adpipe_handlers import Document, Many, One

class Ads(Document):
    tables, topic = ["shop.ads"], "shop"
    related = {
        "advertiser": One("shop.advertisers", on="advertiser_id"),
        "photos": Many("shop.photos", on="ad_id"),
        "keywords": Many("shop.keywords", through="shop.ad_keywords", on="ad_id", to="keyword_id"),
    }

    def document(self, row):
        if row["advertiser"]:
            return {
                "title": row["title"],
                "advertiser": row["advertiser"]["name"],
                "photos": sorted(photo["url"] for photo in row["photos"]),
                "keywords": sorted(keyword["word"] for keyword in row["keywords"]),
            }
"""

JOIN = """
SELECT ads.id, title, name,
    (SELECT JSON_ARRAYAGG(url) FROM photos WHERE ad_id = ads.id) AS photos,
    (SELECT JSON_ARRAYAGG(word) FROM ad_keywords JOIN keywords ON keywords.id = keyword_id
        WHERE ad_id = ads.id) AS keywords
FROM ads JOIN advertisers ON advertisers.id = advertiser_id
"""

# Ads from 1000 up, and the advertiser 100, are never written to at random.
WRITES = [
    "REPLACE advertisers VALUES ({few}, '{text}')",
    "UPDATE advertisers SET name = '{text}' WHERE id = {few}",
    "UPDATE advertisers SET id = {other_few} WHERE id = {few}",
    "DELETE FROM advertisers WHERE id = {few} AND {ad} % 3 = 0",
    "REPLACE ads VALUES ({ad}, {few}, '{text}', RAND({ad}))",
    "INSERT INTO ads VALUES ({ad}, {few}, '{text}', 1)",
    "UPDATE ads SET title = '{text}' WHERE id = {ad}",
    "UPDATE ads SET advertiser_id = NULLIF({few}, 0) WHERE id = {ad}",
    "UPDATE ads SET id = {other_ad} WHERE id = {ad}",
    "DELETE FROM ads WHERE id = {ad}",
    "REPLACE photos VALUES ({other_ad}, {ad}, '{text}')",
    "UPDATE photos SET ad_id = {ad} WHERE id = {other_ad}",
    "DELETE FROM photos WHERE id = {ad}",
    "REPLACE keywords VALUES ({few}, '{text}')",
    "UPDATE keywords SET id = {other_few} WHERE id = {few}",
    "INSERT INTO ad_keywords VALUES ({ad}, {few}), ({other_ad}, {other_few})",
    "UPDATE ad_keywords SET ad_id = {other_ad} WHERE ad_id = {ad}",
    "DELETE FROM ad_keywords WHERE ad_id = {ad} LIMIT 1",
]


class Shop:
    """As a context manager, it is written to in the background."""

    def __init__(self, mysql, name, seed=1):
        self.mysql, self.name = mysql, name
        self.source = {"type": "mysql", "url": mysql.url, "start": "snapshot"}
        self.handler = HANDLER.replace('"shop', f'"{name}')
        self.writes = 0
        self._chance = random.Random(seed)
        mysql.execute(f"CREATE DATABASE {name}")
        steady = ", ".join(f"({id}, 100, 'steady', 1)" for id in range(1000, 1010))
        self.execute(
            *(f"CREATE TABLE {table}" for table in TABLES),
            "INSERT INTO advertisers VALUES (100, 'steady')",
            f"INSERT INTO ads VALUES {steady}",
        )
        self.write(200)

    def execute(self, *statements):
        self.mysql.execute(*statements, database=self.name)

    def project(self, folder, engine=None, **keys):
        sinks = engine and {"search": engine.sink()}
        return Project(folder, self.source, sinks, self.handler, **keys)

    def documents(self):
        return {
            str(row["id"]): {
                "title": row["title"],
                "advertiser": row["name"],
                "photos": sorted(json.loads(row["photos"] or "[]")),
                "keywords": sorted(json.loads(row["keywords"] or "[]")),
            }
            for row in self.mysql.query(JOIN, database=self.name)
        }

    def write(self, transactions, pause=None):
        chance = self._chance
        with self.mysql.connect(self.name) as connection, connection.cursor() as cursor:
            for _ in range(transactions):
                connection.begin()
                for statement in chance.choices(WRITES, k=chance.randint(1, 3)):
                    ad, other_ad = chance.sample(range(40), 2)
                    few, other_few = chance.sample(range(7), 2)
                    values = {"ad": ad, "other_ad": other_ad, "few": few, "other_few": other_few}
                    with suppress(pymysql.IntegrityError):
                        cursor.execute(statement.format(text=f"w{self.writes}", **values))
                connection.commit()
                self.writes += 1
                if pause and self._stop.wait(pause):
                    return

    def wait_for_writes(self, count):
        goal = self.writes + count
        wait_until(lambda: self.writes >= goal, what="more writes")

    def wait_for_delivery(self, engine):
        """Until a change that is made now shows in the index."""
        title = f"mark {random.random()}"
        self.execute(f"UPDATE ads SET title = '{title}' WHERE id = 1009")
        wait_until(lambda: engine.documents(self.name).get("1009", {}).get("title") == title)

    def __enter__(self):
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self.write, args=(10**9, 0.015))
        self._thread.start()
        return self

    def __exit__(self, *exception):
        alive = self._thread.is_alive()
        self._stop.set()
        self._thread.join()
        assert alive
