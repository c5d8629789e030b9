"""What goes wrong with a conversion, and with its result."""

from typing import NamedTuple


class Problem(NamedTuple):
    subject: str  # an operator, or "input 0", say
    cause: str
    source: str = ""  # the file, line and code, where they are known

    def __str__(self) -> str:
        return f"{self.subject}: {self.cause}" + (f"\n    at {self.source}" if self.source else "")


class ConversionError(ValueError, AssertionError):
    """A model cannot be converted. Stock raises AssertionError or a bare Exception."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n  ".join(["cannot convert the model to NNAPI:", *map(str, self.problems)])


class InvalidModelError(ValueError):
    """A serialized model breaks a rule of NNAPI or of PyTorch's loader."""


def require(condition: object, rule: str) -> None:
    if not condition:
        raise InvalidModelError(rule)
