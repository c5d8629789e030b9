"""lowerkit's exceptions. Each extends the types that stock code raises in its place, if any."""


class UnreadableTensorError(TypeError, ValueError, NotImplementedError):
    """A tensor has no values that can be read: it is meta, fake, freed or a wrapper, say.

    Example:
        >>> lowerkit.to_numpy(torch.ones(2, device="meta"))
        Traceback (most recent call last):
        lowerkit.errors.UnreadableTensorError: cannot read the tensor: it is a meta tensor...
    """


class ModelTooLargeError(TypeError, ValueError, RuntimeError):
    """A model needs a data file beside it, but its destination has no place for one.

    Example:
        >>> try:
        ...     torch.onnx.export(model, (x,), io.BytesIO())
        ... except lowerkit.ModelTooLargeError:
        ...     torch.onnx.export(model, (x,), "model.onnx")
    """


class CheckError(AssertionError):
    """An export is wrong, or could not be checked.

    Args:
        report: The `CheckReport`. The error keeps it under this name, and shows it as its message.

    Example:
        >>> lowerkit.CheckReport("not checked", "onnxruntime is missing").raise_if_not_ok()
        Traceback (most recent call last):
        lowerkit.errors.CheckError: Not checked: onnxruntime is missing
    """

    def __init__(self, report: object) -> None:
        super().__init__(report)
        self.report = report


class MapError(RuntimeError, ValueError):
    """`map` cannot slice its input into rows, or cannot stack the rows' results.

    Example:
        >>> from lowerkit.higher_order_ops.map import map
        >>> map(sum, [torch.ones(2), torch.ones(3)])
        Traceback (most recent call last):
        lowerkit.errors.MapError: map: the leading sizes differ: xs[1] has 3 rows, but xs[0] has 2
    """
