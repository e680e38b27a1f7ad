"""A supervisor's HTTP server, as its monitors see it."""

import json
from contextlib import closing
from http.client import HTTPConnection, HTTPException

from prometheus_client.parser import text_string_to_metric_families

from adpipe.testing import wait_until
from adpipe.testing.servers import free_port


class Metrics:
    def __init__(self, text):
        families = text_string_to_metric_families(text)
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the samples that have these labels; None if there is none."""
        values = [
            sample.value
            for sample in self.samples
            if sample.name == f"adpipe_{name}" and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None


class Endpoint:
    def __init__(self):
        self.port = free_port()
        self.listen = f"127.0.0.1:{self.port}"

    def get(self, path, method="GET", timeout=10, **headers):
        """The status and the body; None and no text if nothing answers."""
        try:
            with closing(HTTPConnection("127.0.0.1", self.port, timeout=timeout)) as connection:
                connection.request(method, path, headers=headers)
                response = connection.getresponse()
                return response.status, response.read().decode()
        except (OSError, HTTPException):
            return None, ""

    def ready(self, query=""):
        return self.get(f"/readyz{query}")[0] == 200

    def metrics(self):
        return Metrics(self.get("/metrics")[1])

    def status(self, **headers):
        return json.loads(self.get("/status.json", **headers)[1])

    def is_in(self, state, **labels):
        return bool(self.metrics()("pipeline_state", state=state, **labels))

    def wait_for(self, name, test=bool, **labels):
        """Wait until a metric exists and passes `test`."""

        def passes():
            value = self.metrics()(name, **labels)
            return value is not None and test(value)

        wait_until(passes, what=f"the metric {name} {labels}")
