"""lowerkit's exceptions. Each extends the types that stock code raises in its place."""


class UnreadableTensorError(TypeError, ValueError, NotImplementedError):
    """A tensor has no values that can be read: it is meta, fake, freed or a wrapper, say."""


class ModelTooLargeError(TypeError, ValueError, RuntimeError):
    """A model needs a data file beside it, but its destination has no place for one."""


class MapError(RuntimeError, ValueError):
    """`map` cannot slice its input into rows, or cannot stack the rows' results."""
