"""Plugins that are broken, doubled or not asked for."""

import sys

import pytest

from adpipe.plugin import ConfigError
from adpipe.testing import Project

KINDS = ["sources", "sinks", "handlers", "formats"]


@pytest.fixture
def project(tmp_path):
    (tmp_path / "inbox").mkdir()
    (tmp_path / "inbox/a").touch()
    files = {"type": "files", "path": "inbox", "start": "earliest", "settle": "20ms", "poll": "1s"}
    return Project(tmp_path, files)


def use(project, kind):
    project.pipeline |= {
        "sources": {"source": {"type": "acme"}},
        "sinks": {"sinks": {"out": {"type": "acme"}}},
        "handlers": {"handlers": ["acme"]},
        "formats": {"sinks": {"out": {"type": "jsonl", "path": "out", "format": "acme"}}},
    }[kind]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("code", "cause"),
    [("import no_such_library", "no_such_library"), ("def (", "SyntaxError"), ("Plugin = 1", "")],
    ids=["import", "syntax", "wrong object"],
)
def test_a_broken_plugin_is_reported_by_package(package, project, kind, code, cause):
    package("acme-broken", f"adpipe.{kind}", code)
    use(project, kind)
    with pytest.raises(ConfigError, match=rf"acme-broken 2\.1.*{cause}"):
        project.run()


@pytest.mark.parametrize("kind", KINDS)
def test_a_duplicate_names_both_packages_and_imports_neither(package, project, kind):
    for name in ("acme-one", "acme-two"):
        package(name, f"adpipe.{kind}", "")
    use(project, kind)
    with pytest.raises(ConfigError, match=r"both acme-one 2\.1 and acme-two 2\.1"):
        project.run()
    assert "both acme-one" in project.cli("plugins", config=False).stdout
    assert not {"acme_one", "acme_two"} & sys.modules.keys()


def test_an_unused_plugin_is_never_imported(package, project, tmp_path):
    for kind in KINDS:
        code = f"open({str(tmp_path / 'imported')!r}, 'w').close()\nraise RuntimeError('boom')"
        package(f"acme-{kind}", f"adpipe.{kind}", code)
    project.run()
    assert len(project.messages()) == 1
    assert [project.cli(command).exit_code for command in ("status", "doctor")] == [0, 0]
    assert project.cli("tail", str(tmp_path / "no folder"), config=False).exit_code != 0
    assert "acme-sinks 2.1" in project.cli("plugins", config=False).stdout
    assert not (tmp_path / "imported").exists()

    checked = project.cli("plugins", "--check", config=False)
    assert (checked.exit_code, checked.stdout.count("boom")) == (1, 4)
    assert (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    "code",
    [
        "raise RuntimeError('boom')",
        "from adpipe.plugin import hookimpl\n@hookimpl\ndef adpipe_no_such_hook(): pass",
    ],
    ids=["import", "unknown hook"],
)
def test_broken_hooks_are_reported_and_left_out(package, project, caplog, code):
    package("acme-hooks", "adpipe", code, target="")
    assert project.cli("status").exit_code == 0
    assert "acme-hooks 2.1" in caplog.text
