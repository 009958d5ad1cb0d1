"""Python projects. Each worktree gets a `.venv` of its own where that can be built.

A copy of the user's would still name its old place in every script, and through a link to it an agent's
`pip install -e .` would point the user's environment at a worktree.
"""

import os
import re
import shlex
import shutil
import tomllib
from typing import Any

from loomfile.ops.init.survey import Survey, Toolchain

OWN = ".venv/bin/python"
FOR_TESTS = ("dev", "test", "tests", "testing")
REQUIREMENTS = (
    "requirements.txt",
    "requirements/base.txt",
    *(form.format(use) for use in FOR_TESTS for form in ("requirements-{}.txt", "requirements_{}.txt")),
    *(form.format(use) for use in FOR_TESTS for form in ("{}-requirements.txt", "requirements/{}.txt")),
)
SETTINGS = ("pyproject.toml", "setup.py", "setup.cfg", "tox.ini")


def python(project: Survey) -> Toolchain:
    requirements = [name for name in REQUIREMENTS if project.has(name)]
    try:
        pyproject = tomllib.loads(project.text("pyproject.toml"))
    except tomllib.TOMLDecodeError:
        return Toolchain(notes=("pyproject.toml could not be read, so it was passed over.",))
    has_venv = (project.folder / OWN).exists()
    runner = _runner(project, requirements)
    extras = [name for name in FOR_TESTS if name in pyproject.get("project", {}).get("optional-dependencies", {})]
    with_extras = "".join(f" --extra {name}" for name in extras)

    setup: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    interpreter = OWN
    if not project.in_git:
        interpreter = OWN if has_venv else "poetry run python" if project.has("poetry.lock") else "python3"
    elif pyproject and (lock := project.lock("uv.lock")):
        setup = (f"uv sync --frozen{with_extras}",)
        interpreter = os.path.relpath(lock.parent / OWN, project.folder)
    elif project.has("poetry.lock"):
        # Poetry installs into whichever environment is active, which could be the user's.
        install = f'VIRTUAL_ENV="$PWD/.venv" poetry install{with_extras.replace("--extra", "--extras")}'
        setup = (_new_venv(project), install)
    elif wanted := _for_pip(project, pyproject, requirements, extras):
        setup = (
            _new_venv(project),
            f"{OWN} -m pip install -q {shlex.join(wanted + ['pytest'] * (runner == 'pytest'))}",
        )
    elif has_venv:
        inside = project.folder.relative_to(project.root) / OWN
        interpreter = f'"$LOOM_CHECKOUT"/{shlex.quote(str(inside))}'
        notes = ("No file lists this project's Python packages, so the tests use your own .venv.",)
    else:
        interpreter = "python3"
    return Toolchain(setup, runner and f"{interpreter} -m {runner}", notes if runner else ())


def _runner(project: Survey, requirements: list[str]) -> str | None:
    """Returns the test runner, or None without tests: finding none passes in some versions and fails in others."""
    folder = project.folder
    settings = "".join(project.text(name) for name in (*SETTINGS, *requirements))
    patterns = ("test_*.py", "*_test.py", "test*/**/test_*.py", "test*/**/*_test.py", "[!.]*/test*/test_*.py")
    first = next((path for pattern in patterns for path in sorted(folder.glob(pattern))), None)
    if first is None:
        return "pytest" if "[tool.pytest" in settings or project.has("pytest.ini") else None
    if "pytest" in settings or (folder / ".venv/bin/pytest").exists() or "unittest" not in project.text(first):
        return "pytest"
    top = first.relative_to(folder).parts[0]
    is_found = first.parent == folder or (folder / top / "__init__.py").exists()
    return "unittest" if is_found else f"unittest discover -s {shlex.quote(str(first.parent.relative_to(folder)))}"


def _new_venv(project: Survey) -> str:
    """Returns the command that makes a venv of the user's Python. It ignores itself, as theirs may be doing."""
    version = re.search(r"(?m)^version(?:_info)? = (3\.\d+)", project.text(".venv/pyvenv.cfg"))
    interpreter = f"python{version[1]}" if version and shutil.which(f"python{version[1]}") else "python3"
    return f"{interpreter} -m venv .venv && echo '*' > .venv/.gitignore"


def _for_pip(project: Survey, pyproject: dict[str, Any], requirements: list[str], extras: list[str]) -> list[str]:
    wanted = [word for name in requirements for word in ("-r", name)]
    # An application may have a [project] table and yet be no package that pip could build.
    installed = project.folder.glob(".venv/lib/*/site-packages/*.dist-info/direct_url.json")
    is_editable = any(f'"{project.folder.as_uri()}"' in project.text(path) for path in installed)
    if is_editable or "build-system" in pyproject or project.has("setup.py"):
        wanted += ["-e", f".[{','.join(extras)}]" if extras else "."]
    else:
        table = pyproject.get("project", {})
        wanted += table.get("dependencies", [])
        wanted += [each for name in extras for each in table["optional-dependencies"][name]]
    groups = pyproject.get("dependency-groups", {})  # spelt out, since only a recent pip has --group
    return wanted + [each for name in FOR_TESTS for each in groups.get(name, ()) if isinstance(each, str)]
