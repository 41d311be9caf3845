from collections.abc import Iterable


class DeclarationError(ValueError):
    """An operator's declaration is wrong. `file` and `line` locate it when it came from a library."""

    def __init__(self, message: str, file: str | None = None, line: int | None = None) -> None:
        super().__init__(message if file is None else f"{file}:{line}: {message}")
        self.file = file
        self.line = line


def choices(names: Iterable[str]) -> str:
    return ", ".join(names) or "(none)"
