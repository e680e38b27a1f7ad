"""The source, sink and format in docs/plugins.md, run together as one installed package."""

import json
import re
from pathlib import Path

from adpipe.testing import Project

MANUAL = Path(__file__).parents[2] / "docs/plugins.md"


def test_the_samples_work(package, tmp_path):
    sink, source, wire_format, hooks, _ = re.findall(r"(?s)```python\n(.*?)```", MANUAL.read_text())
    package("acme-sink", "adpipe.sinks", sink, ":FolderSink")
    package("acme-source", "adpipe.sources", source, ":LinesSource")
    package("acme-format", "adpipe.formats", wire_format, ":RowsOnly")
    package("acme-hooks", "adpipe", hooks, "")
    project = Project(
        tmp_path,
        {"type": "acme", "path": "lines", "start": "earliest"},
        {
            "a": {"type": "acme", "path": "out"},
            "b": {"type": "jsonl", "path": "b", "format": "acme"},
        },
    )
    for text in ('{"id": 1}\n{"id"', '{"id": 1}\n{"id": 2}\n'):
        (tmp_path / "lines").write_text(text)
        project.run()

    batches = sorted((tmp_path / "out").iterdir())
    assert [json.loads(batch.read_text())["data"] for batch in batches] == [{"id": 1}, {"id": 2}]
    assert project.messages("b") == [{"deleted": False, "row": {"id": id}} for id in (1, 2)]
    assert "takes no baselines" in project.cli("doctor").stdout
    assert project.cli("hello", config=False).stdout == "Hello\n"
