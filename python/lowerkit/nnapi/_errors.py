"""What goes wrong with a conversion, and with its result."""

from typing import NamedTuple


class Problem(NamedTuple):
    """One reason why a model cannot be converted.

    Attributes:
        subject: An operator such as "aten::erf", or a place such as "input 0".
        cause: What NNAPI cannot express.
        source: The file, line and code that the node came from, where they are known.

    Example:
        >>> print(Problem("aten::erf", "this operator has no NNAPI lowering"))
        aten::erf: this operator has no NNAPI lowering
    """

    subject: str
    cause: str
    source: str = ""

    def __str__(self) -> str:
        return f"{self.subject}: {self.cause}" + (f"\n    at {self.source}" if self.source else "")


class ConversionError(ValueError, AssertionError):
    """A model cannot be converted. Stock raises AssertionError or a bare Exception.

    Attributes:
        problems: A `Problem` for each node, input or output that is at fault.

    Example:
        >>> try:
        ...     lowerkit.nnapi.serialize_model(torch.nn.ReLU(), [torch.ones(2)])
        ... except ConversionError as error:
        ...     print([problem.subject for problem in error.problems])
        ['the module']
    """

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n  ".join(["cannot convert the model to NNAPI:", *map(str, self.problems)])


class InvalidModelError(ValueError):
    """A serialized model breaks a rule of NNAPI or of PyTorch's loader.

    Example:
        >>> lowerkit.nnapi.check(([1], [], [], [], [], 0))
        Traceback (most recent call last):
        lowerkit.nnapi._errors.InvalidModelError: the blob ends early
    """


def require(condition: object, rule: str) -> None:
    if not condition:
        raise InvalidModelError(rule)
