"""Opening the recorded fixtures, at another path than the one that they were made at."""

import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import yaml

from tests.formats.scenario import empty_project

# The keys of these maps are the pipeline's own words, or the parts of a key, which a release may compute anew.
DATA = {"key", "outputs", "structured", "schema", "vars", "waits", "item", "artifacts"}


def unpack(version, mode, folder):
    with tarfile.open(Path(__file__).with_name(f"version-{version}") / f"{mode}.tar.xz") as archive:
        # The `data` filter refuses the absolute link that `loom apply` leaves in .loom/.
        archive.extraction_filter = getattr(tarfile, "tar_filter", None)
        archive.extractall(folder)
    return folder


def restored(recorded, home, tools):
    """A project that is a copy of a recorded one."""
    project = empty_project(home, tools)
    shutil.copytree(recorded, project.root, symlinks=True, dirs_exist_ok=True)
    return project


def without_state(recorded, home, tools):
    """A project with a recorded one's files and commits, but none of its runs or snapshots."""
    project = empty_project(home, tools)
    if (recorded / ".git").exists():
        project.git("clone", "-q", "--depth=1", f"file://{recorded}", ".")
        (project.root / "docs/link.md").unlink()  # copytree does not replace a link
    state = shutil.ignore_patterns(".git", ".loom", "loom.lock")
    shutil.copytree(recorded, project.root, symlinks=True, dirs_exist_ok=True, ignore=state)
    return project


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def stored_documents(root, export):
    """Each record that a project and its export hold, with the name of its kind."""
    line = root / ".loom/loom"
    logs = [(path.name, path.read_text()) for path in line.rglob("*.jsonl")]
    with zipfile.ZipFile(export) as archive:
        yield "manifest", json.loads(archive.read("manifest.json"))
        logs += [(f"exported {name}", archive.read(name)) for name in ("journal.jsonl", "results.jsonl")]
    for name, text in logs:
        for record in records(text):
            yield f"{name} {record.get('event') or record.get('mark') or ''}".strip(), record
    for answer in line.glob("runs/*/answer-*.json"):
        yield "answer", json.loads(answer.read_text())
    lock = yaml.safe_load((root / "loom.lock").read_text())
    for stage in lock.pop("stages").values():
        yield "loom.lock stage", stage
    yield "loom.lock", lock


def field_names(value, path):
    """Every field in `value`, at any depth, as in `results.jsonl.work.change.before.tree`."""
    if isinstance(value, list):
        for element in value:
            yield from field_names(element, path)
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield f"{path}.{name}"
            if name not in DATA:
                yield from field_names(inner, f"{path}.{name}")
