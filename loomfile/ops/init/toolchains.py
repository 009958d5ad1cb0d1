"""How a project is set up in a fresh worktree, and how it is tested."""

import json
import re

from loomfile.ops.init.python import python
from loomfile.ops.init.survey import Survey, Toolchain

# None of these may write the lock file: what setup changes in tracked files is undone.
NODE_INSTALLS = {
    "pnpm-lock.yaml": "pnpm install --frozen-lockfile",
    "yarn.lock": "yarn install --frozen-lockfile",
    "bun.lock": "bun install --frozen-lockfile",
    "bun.lockb": "bun install --frozen-lockfile",
    "package-lock.json": "npm ci",
    "npm-shrinkwrap.json": "npm ci",
}


def detect(project: Survey) -> Toolchain:
    found = [finder(project) for finder in (_node, python, _cargo, _go)]
    # In place, stages have the user's own dependencies, which a setup would replace.
    setup = tuple(command for each in found for command in each.setup if project.in_git)
    test = " && ".join(each.test for each in found if each.test) or _make(project)
    return Toolchain(setup, test, tuple(note for each in found for note in each.notes))


def _node(project: Survey) -> Toolchain:
    if not project.has("package.json"):
        return Toolchain()
    try:
        package = dict(json.loads(project.text("package.json")))
        script = str(dict(package.get("scripts") or {}).get("test") or "")
    except (ValueError, TypeError):
        return Toolchain(notes=("package.json could not be read, so it was passed over.",))
    locks = [lock for name in NODE_INSTALLS if (lock := project.lock(name))]
    chosen = str(package.get("packageManager", "")).partition("@")[0]
    locks.sort(key=lambda lock: (-len(lock.parts), NODE_INSTALLS[lock.name].split()[0] != chosen))
    if not locks:
        needs_any = any(package.get(key) for key in ("dependencies", "devDependencies", "workspaces"))
        install = "npm install --no-package-lock" if needs_any else ""
    elif locks[0].name == "yarn.lock" and "\n__metadata:" in project.text(locks[0]):
        install = "yarn install --immutable"  # Yarn 2 and later
    else:
        install = NODE_INSTALLS[locks[0].name]
    manager = (install or "npm").split()[0]
    # `bun test` is bun's own runner, not the script. `npm init` writes a script that only fails.
    test = f"{'bun run' if manager == 'bun' else manager} test" if script and "no test spec" not in script else None
    lost = install and project.in_git and "--immutable" not in install and not project.ignores("node_modules/")
    notes = ("Add node_modules/ to .gitignore: of what `setup` makes, a worktree keeps only ignored files.",)
    return Toolchain((install,) if install else (), test, notes if lost else ())


def _cargo(project: Survey) -> Toolchain:
    if not project.has("Cargo.toml"):
        return Toolchain()
    # An agent's sandbox may have no network. A folder that setup made is kept, so builds are incremental.
    keep_builds = ("mkdir -p target && touch target/.keep",) if project.ignores("target/") else ()
    return Toolchain(("cargo fetch", *keep_builds), "cargo test")


def _go(project: Survey) -> Toolchain:
    return Toolchain(("go mod download",), "go test ./...") if project.has("go.mod") else Toolchain()


def _make(project: Survey) -> str | None:
    rules = "\n".join(project.text(name) for name in ("GNUmakefile", "makefile", "Makefile") if project.has(name))
    return next((f"make {goal}" for goal in ("test", "check") if re.search(rf"(?m)^{goal}\s*:(?!:?=)", rules)), None)
