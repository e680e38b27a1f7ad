"""The steps of docs/formats.md: Maxwell's exchange, its consumer's queue, and its last position."""

import json

from adpipe.testing import Project, wait_until


def test_a_consumer_of_maxwell_gets_what_follows_its_position(mysql, rabbitmq, name, tmp_path):
    mysql.execute(
        f"CREATE DATABASE {name}",
        f"CREATE TABLE {name}.ads (PRIMARY KEY (id)) SELECT 1 AS id, 1.50 AS bid",
    )
    (stopped,) = mysql.query("SHOW BINARY LOG STATUS")
    mysql.execute("UPDATE ads SET id = 2", "DELETE FROM ads", database=name)
    source = {
        "type": "mysql",
        "url": mysql.url,
        "tables": [f"{name}.*"],
        "start": {"file": stopped["File"], "offset": stopped["Position"]},
    }
    sink = {
        "type": "amqp",
        "url": rabbitmq.url,
        "format": "maxwell",
        "exchange": {"name": name, "type": "fanout", "durable": False},
        "routing_key": "{topic}",
    }
    with rabbitmq.connect() as connection:
        channel = connection.channel()
        channel.exchange_declare(name, "fanout")
        channel.queue_declare(name, durable=True)
        channel.queue_bind(name, name)

        Project(tmp_path, source, {"bus": sink}).run()

        def delivery():
            method, _, body = channel.basic_get(name, auto_ack=True)
            return method and (method.routing_key, json.loads(body))

        got = [wait_until(delivery), wait_until(delivery)]
        assert channel.queue_delete(name).method.message_count == 0
    assert [(key, m["type"], m["data"], m.get("old"), m["commit"]) for key, m in got] == [
        (f"{name}.ads", "update", {"id": 2, "bid": 1.5}, {"id": 1}, True),
        (f"{name}.ads", "delete", {"id": 2, "bid": 1.5}, None, True),
    ]
