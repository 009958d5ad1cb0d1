"""Finding the pipeline file. Quick commands import this, so it loads neither yaml nor pydantic."""

from pathlib import Path

from loomfile.model.errors import UsageError


def find_pipeline(start: Path) -> Path:
    """Returns loom.yaml or loom.yml in `start` or above it, up to the repository's root. Raises UsageError."""
    start = start.resolve()
    for folder in (start, *start.parents):
        if found := yaml_named(folder, "loom"):
            return found
        if (folder / ".git").exists():
            break
    searched = str(start) if folder == start else f"{start} or any folder above it, up to {folder}"
    raise UsageError(f"There is no loom.yaml in {searched}.", "Write one, or name another file with -f.")


def yaml_named(folder: Path, stem: str) -> Path | None:
    """Returns the folder's `stem.yaml` or `stem.yml`, if any. Raises UsageError if it has both."""
    found = [path for path in (folder / f"{stem}.yaml", folder / f"{stem}.yml") if path.is_file()]
    if len(found) > 1:
        raise UsageError(f"Both {stem}.yaml and {stem}.yml are in {folder}.", "Keep only one of them.")
    return found[0] if found else None
