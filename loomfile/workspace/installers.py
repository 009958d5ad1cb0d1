"""Which `setup` commands only install dependencies, and which files decide what those install."""

import posixpath
import re
from collections.abc import Mapping
from functools import lru_cache

_MANIFESTS = re.compile(
    r"package\.json|package-lock\.json|npm-shrinkwrap\.json|pnpm-(lock|workspace)\.yaml|bun\.lockb|bunfig\.toml"
    r"|deno\.jsonc?|\.npmrc|\.yarnrc(\.yml)?|\.pnpmfile\.cjs|\.nvmrc|\.tool-versions|\.?mise\.toml|\.\w+-version"
    r"|pyproject\.toml|setup\.(py|cfg)|(uv|poetry|pdm)\.toml|Pipfile|.*(requirements|constraints).*\.(txt|in)"
    r"|pylock.*\.toml|environment\.ya?ml|go\.(mod|sum|work)|Cargo\.toml|rust-toolchain(\.toml)?|Gemfile|.*\.gemspec"
    r"|composer\.json|mix\.exs|pubspec\.yaml|Podfile|Package\.(swift|resolved)|packages\.lock\.json|.*\.(cs|fs)proj"
    r"|Directory\..*\.props|\.gitmodules|\.pre-commit-config\.yaml|.*\.patch|.*\.lock|.*\.lockfile"
)
_PIP = r"(uv pip|pip3?|python[\d.]* -m pip) (install|sync)"
_INSTALLER = re.compile(
    r"(npm|pnpm|bun|deno) (ci|i|install)( .*)?|yarn( install| -.*)?( -.*)?|corepack (enable|install|prepare)( .*)?"
    rf"|{_PIP}( .*)?|(uv|poetry|pdm|pipenv|rye|pixi) (sync|install|venv)( .*)?|(python[\d.]* -m )?(venv|virtualenv) .*"
    r"|go mod download( .*)?|cargo fetch( .*)?|bundle( (install|config)( .*)?)?|(composer|pod|mise|asdf) install( .*)?"
    r"|mix deps\.get( .*)?|(dart|flutter) pub get( .*)?|dotnet restore( .*)?|swift package resolve"
    r"|git submodule update( .*)?|pre-commit install( .*)?"
    r"|(cd|export|set|mkdir|touch|echo) .*|(source|\.) \S*/activate|true|#.*|"
)
# These copy the project's own code into the environment.
_INSTALLS_A_COPY = re.compile(
    rf"{_PIP}.*(?<! -e)(?<! --editable)(?<! -r)(?<! -c)(?<! --python) ['\"]?\.|.* --no-editable"
)
_NODE = r"\b(npm|pnpm|yarn|bun)\b(?!.*--ignore-scripts)"
# The installer, a manifest's name, and what shows in it.
_OWN_CODE = (
    (
        _NODE,
        r"package\.json",
        rb'"(prepare|(pre|post)?install)"\s*:\s*"(?!(husky( install)?|patch-package|npx only-allow \w+)")',
    ),
    (r"\b(pnpm|yarn|bun)\b", r"package\.json", rb'"file:'),
    (r"\bpip", r".*\.(txt|in)", rb"(?m)^\s*(\.|[\w.-]+/|file:|\S+\s*@\s*file:)"),
    (r"\buv\b", r"uv\.lock", rb"source = \{ directory ="),
    (r"\bpoetry\b", r"poetry\.lock", rb"(?m)^type = \"directory\""),
)
_BEFORE_THE_PROGRAM = re.compile(r"(\w+=\S* +)*(\S*/bin/)?")


def is_manifest(path: str) -> bool:
    """Whether the file lists a project's dependencies, or locks their versions."""
    return bool(_MANIFESTS.fullmatch(posixpath.basename(path))) or "requirements/" in path


@lru_cache(maxsize=64)
def only_installs(script: str) -> bool:
    """Whether each command of the script is a known installer. One that is misread counts as a build."""
    if "$(" in script or "`" in script:
        return False
    commands = (" ".join(part.split()) for part in re.split(r"&&|\|\|?|[;\n]", script.replace("\\\n", " ")))
    programs = (_BEFORE_THE_PROGRAM.sub("", command, count=1) for command in commands)
    return all(_INSTALLER.fullmatch(program) and not _INSTALLS_A_COPY.match(program) for program in programs)


def builds_own_code(script: str, manifests: Mapping[str, bytes]) -> bool:
    """Whether an installer also builds the project, or installs a copy of a folder of it, as its manifests say."""
    for path, content in manifests.items():
        for runs, name, mark in _OWN_CODE:
            if re.search(runs, script) and re.fullmatch(name, posixpath.basename(path)) and re.search(mark, content):
                return True
    return False


def tells_of_own_code(path: str) -> bool:
    return any(re.fullmatch(name, posixpath.basename(path)) for _, name, _ in _OWN_CODE)


def installs_python_packages(script: str) -> bool:
    return bool(re.search(r"\b(pip[\d.]*|uv|poetry|pdm|pipenv|flit|maturin|setup\.py)\b", script))
