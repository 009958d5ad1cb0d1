"""loom's one exception tree, sorted by what the caller can do."""

from loomfile.model.status import Reason


class LoomError(Exception):
    """A failure that loom can explain. `hint` says what to do next."""

    exit_code = 1

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}" if self.hint else self.message


class UsageError(LoomError):
    """The command cannot be carried out as given; nothing has run."""

    exit_code = 2


class MissingExtra(UsageError):
    """A feature needs an optional dependency that is not installed."""

    def __init__(self, extra: str, feature: str = "") -> None:
        super().__init__(
            f"`{feature or f'loom {extra}'}` needs the `{extra}` extra",
            f'Install loom again with it, as `pipx install --force "loomfile[{extra}] @ git+URL"`, '
            f"or `pip install '.[{extra}]'` in a clone.",
        )


class StageError(LoomError):
    """Fails one stage; the run goes on."""

    def __init__(self, reason: Reason, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.reason = reason

    @property
    def headline(self) -> str:
        return self.message.strip().partition("\n")[0].rstrip(":")


class JoinError(StageError):
    """Branches conflict, or fail their checks once merged. `allow_failure` does not cover it: a side would be lost."""


class TemplateError(StageError):
    """A template could not be rendered, or gave a value that its key does not take."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(Reason.TEMPLATE, message, hint)
