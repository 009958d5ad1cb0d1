"""The same graphs, written for loom, make, Task and DVC."""

import json
import subprocess
from pathlib import Path


def chain(length, *, source=True):
    """Each stage prints what the one before it printed. Without `source`, even the first can be reused."""
    stages = {"s0": {"run": "echo x"} | ({} if source else {"reads": []})}
    return stages | {f"s{n}": {"run": f"echo {{{{ stages.s{n - 1}.text }}}}"} for n in range(1, length)}


def fan_out(width):
    return {"each": {"for_each": f"range({width})", "run": "echo {{ item }}"}}


def write_loom(folder: Path, stages, **top):
    folder.mkdir(parents=True, exist_ok=True)
    lines = [f"{key}: {json.dumps(value)}" for key, value in top.items()]
    lines += ["stages:", *(f"  {name}: {json.dumps(stage)}" for name, stage in stages.items())]
    (folder / "loom.yaml").write_text("\n".join(lines) + "\n")
    return folder


def repository(folder: Path, files):
    for number in range(files):
        path = folder / "src" / str(number // 50) / f"module_{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"VALUE = {number}\n" * 20)
    identity = ["-c", "user.name=bench", "-c", "user.email=bench@example.com"]
    for arguments in (["init", "-q"], ["add", "-A"], [*identity, "commit", "-qm", "start"]):
        subprocess.run(["git", *arguments], cwd=folder, check=True)
    return folder


def write_peers(folder: Path, size, *, chained):
    folder.mkdir(parents=True)
    names = [f"s{number}" for number in range(size)]
    before = dict(zip(names[1:], names, strict=False)) if chained else {}
    finals = names[-1:] if chained else names
    rules = "".join(f"{name}: {before.get(name, '')}\n\t@echo x\n" for name in names)
    header = f".PHONY: all {' '.join(names)}\n"
    (folder / "Makefile").write_text(f"{header}all: {' '.join(finals)}\n{rules}")
    tasks = {name: {"deps": [before[name]] if name in before else [], "cmds": ["echo x"]} for name in names}
    (folder / "Taskfile.yml").write_text(json.dumps({"version": "3", "tasks": tasks | {"default": {"deps": finals}}}))
    steps = {
        name: {"cmd": f"echo x > {name}.out", "outs": [f"{name}.out"]}
        | ({"deps": [f"{before[name]}.out"]} if name in before else {})
        for name in names
    }
    (folder / "dvc.yaml").write_text(json.dumps({"stages": steps}))
    return folder
