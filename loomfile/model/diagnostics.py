"""Mistakes in a file, each with its line and column."""

from collections.abc import Sequence
from dataclasses import dataclass

from loomfile.model.errors import UsageError
from loomfile.model.secrets import MASK


@dataclass(frozen=True)
class Diagnostic:
    """One thing wrong in a file. Lines and columns count from 1."""

    file: str
    line: int
    column: int
    source: str
    message: str
    hint: str = ""

    def __str__(self) -> str:
        lines = [f"{self.file}:{self.line}:{self.column}: {self.message}"]
        if self.source.strip():
            # Masked first, since a secret that is cut cannot be recognised.
            source, column = MASK(self.source), len(MASK(self.source[: self.column - 1])) + 1
            start = max(0, column - 80)
            shown = source[start : start + 160].replace("\t", " ")
            lines += [f"  | {shown}", f"  | {' ' * (column - 1 - start)}^"]
        if self.hint:
            lines.append(f"  {self.hint}")
        return "\n".join(lines)


class FileError(UsageError):
    """Every mistake found in a pipeline or rehearsal file."""

    def __init__(self, diagnostics: Sequence[Diagnostic]) -> None:
        super().__init__("\n\n".join(map(str, diagnostics)))
        self.diagnostics = tuple(diagnostics)
