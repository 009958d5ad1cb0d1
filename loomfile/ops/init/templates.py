"""The example pipelines, as templates. A wheel carries copies; a clone has them under examples/."""

import re
from pathlib import Path

from loomfile.model.errors import UsageError

_HERE = Path(__file__).parent
STARTER = _HERE / "starter.yaml"


def _folder() -> Path:
    return packaged if (packaged := _HERE / "examples").is_dir() else _HERE.parents[2] / "examples/pipelines"


def template_names() -> list[str]:
    return sorted(path.parent.name for path in _folder().glob("*/loom.yaml"))


def descriptions() -> dict[str, str]:
    return {name: "".join(re.findall(r"(?m)^description: (.*)", read_template(name)[0])) for name in template_names()}


def read_template(name: str | None) -> tuple[str, list[Path]]:
    """Returns a template's text, and the files beside it that it names."""
    if name is None:
        return STARTER.read_text("utf-8"), []
    if name not in template_names():
        raise UsageError(f"there is no template `{name}`", f"Use one of {', '.join(template_names())}.")
    text = re.sub(r"\A# yaml-language-server.*\n", "", (_folder() / name / "loom.yaml").read_text("utf-8"))
    return text, sorted(path for path in (_folder() / name).iterdir() if path.is_file() and path.name in text)
