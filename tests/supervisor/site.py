"""A supervisor over folders of files, which needs no server."""

import json
import textwrap

import yaml

from adpipe.testing import Project, wait_until
from adpipe.testing.project import Process
from tests.web.endpoint import Endpoint

#: Does what a file's name asks for, while the file `armed` is beside it.
HANDLERS = """
    import os, pathlib, time, warnings, adpipe

    ARMED = pathlib.Path(__file__).with_name("armed")

    class Files(adpipe.Handler):
        tables = ["*"]

        def on_write(self, event):
            path = event.key["path"]
            if path.startswith("raise") and ARMED.exists():
                warnings.warn("about to raise")
                raise ValueError("a secret of " + path)
            if path.startswith("crash") and ARMED.exists():
                os._exit(9)
            if path.startswith("hang"):
                ARMED.with_name("hanging").touch()
                wait_for_disarming()
            return event.message(topic="TOPIC")

        on_update = on_write

    def wait_for_disarming():
        while ARMED.exists():
            time.sleep(0.02)
"""


class Site(Endpoint):
    """Edit `settings` and `pipelines`, then `start`, or `write_config` and reload."""

    def __init__(self, folder, *names, inbox=None, **settings):
        super().__init__()
        self.folder = folder
        self.inbox = inbox or folder / "inbox"
        self.settings = {"http": {"listen": self.listen}, **settings}
        self.pipelines = {}
        folder.mkdir(exist_ok=True)
        for name in names or ["main"]:
            self.add_pipeline(name)
        self.write_handlers()
        (folder / "armed").touch()

    def add_pipeline(self, name):
        (self.inbox / name).mkdir(parents=True, exist_ok=True)
        source = {"type": "files", "path": str(self.inbox / name), "start": "earliest"}
        self.pipelines[name] = {
            "source": source | {"content": "text", "settle": "20ms"},
            "handlers": ["handlers.py"],
            "sinks": {"log": {"type": "jsonl", "path": f"{name}.jsonl"}},
        }

    def write_handlers(self, topic="files", source=HANDLERS):
        (self.folder / "handlers.py").write_text(textwrap.dedent(source).replace("TOPIC", topic))

    def write_config(self):
        document = {**self.settings, "pipelines": self.pipelines}
        (self.folder / "adpipe.yaml").write_text(yaml.safe_dump(document))

    def start(self, *options):
        self.write_config()
        return Process(["run", *options], self.folder)

    def cli(self, *arguments):
        config = str(self.folder / "adpipe.yaml")
        return Project(self.folder, {}).cli(*arguments, "-c", config, config=False)

    def stored(self, pipeline="main"):
        return self.cli("status", "--json").json()["pipelines"][pipeline]

    def disarm(self):
        (self.folder / "armed").unlink()

    def put(self, path, text="text", pipeline="main"):
        draft = self.inbox / "draft"
        draft.write_text(text)
        draft.rename(self.inbox / pipeline / path)

    def hang(self):
        self.put("hang")
        wait_until((self.folder / "hanging").exists, what="the handler to hang")

    def messages(self, pipeline="main"):
        file = self.folder / f"{pipeline}.jsonl"
        lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
        return [json.loads(line) for line in lines]

    def arrival(self, path, pipeline="main"):
        """Wait for the message about this file."""

        def message():
            return next((m for m in self.messages(pipeline) if m["key"]["path"] == path), None)

        return wait_until(message, what=f"the message for {path}")

    def deliver(self, path, pipeline="main"):
        self.put(path, pipeline=pipeline)
        return self.arrival(path, pipeline)

    def wait_until_ready(self):
        wait_until(self.ready, what="/readyz")
