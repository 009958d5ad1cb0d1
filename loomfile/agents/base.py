"""What the adapters of the built-in CLIs have in common."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from loomfile.agents.settings import flags_of, refused_flags, stray_word, unknown_effort


class Builtin:
    """A subclass states its facts below, and adds `launch` and `reader`."""

    name: str
    executable: str
    tested: str | None
    install: str
    login_probe: tuple[str, ...] | None = None
    efforts: ClassVar[Sequence[str] | None] = None  # None: the levels depend on the model
    no_effort: str | None = None  # why `effort` cannot be set at all
    refused: ClassVar[Mapping[str, str]]  # space-separated flags: why not
    refused_if_read_only: ClassVar[Mapping[str, str]] = {}

    def objections(self, settings: Mapping[str, Any]) -> list[tuple[str, str]]:
        flags = flags_of(settings)
        read_only = self.refused_if_read_only if settings.get("permissions") == "read-only" else {}
        return [
            *([("effort", self.no_effort)] if self.no_effort and settings.get("effort") else []),
            *(unknown_effort(self.name, settings.get("effort"), self.efforts) if self.efforts else []),
            *stray_word(self.name, flags),
            *refused_flags(self.name, flags, {**self.refused, **read_only}),
        ]

    def logged_in(self, exit_code: int, stdout: str) -> bool | None:
        return None
