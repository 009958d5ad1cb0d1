"""loom works when installed outside its checkout. Nothing is downloaded: dependencies are borrowed from this venv."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PIP = (sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", "--no-cache-dir")
OFFLINE = ("--no-index", "--no-deps", "--no-build-isolation", "--quiet")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def commit_a_copy(project):
    """Of all that `git add -A` would commit here."""
    copy = project.home / "source"
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    for command in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "loom"]):
        project.git("-C", copy, *command)
    return copy


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a clone, to know which files are loom's")
@pytest.mark.parametrize("origin", ["wheel", "git URL"])
def test_an_installed_copy_runs_an_example(project, origin):
    source, home = commit_a_copy(project), project.home / "venv"
    venv.create(home, symlinks=True)
    [packages] = home.glob("lib/python*/site-packages")
    # A folder named in a .pth file has its own .pth files ignored, so the editable install stays out of sight.
    (packages / "dependencies.pth").write_text("\n".join({sysconfig.get_path(kind) for kind in ("purelib", "platlib")}))
    wanted = f"git+{source.as_uri()}"
    if origin == "wheel":
        run(*PIP, "wheel", *OFFLINE, "--wheel-dir", project.outside, source, env=project.env)
        [wanted] = project.outside.glob("loomfile-*.whl")
    run(*PIP, "--python", home / "bin/python", "install", *OFFLINE, "--no-compile", wanted, env=project.env)
    shutil.copytree(source / "examples/pipelines/migration", project.root, dirs_exist_ok=True)
    shutil.rmtree(source)

    options = {"cwd": project.root, "env": project.env}
    run(home / "bin/loom", "up", "--rehearse", "rehearsal.yaml", **options)
    assert "+from pathlib import Path" in run(home / "bin/loom", "diff", **options)
    assert list(packages.glob("loomfile/engine/stages/__pycache__/agent.*")), "another copy of loom ran"
