"""The one error and the one warning that quantdock raises on purpose."""


class QuantdockError(ValueError):
    """Bad input or an unsupported request, in one line: the place, the cause and the way out."""


class CheckpointWarning(UserWarning):
    """A checkpoint loads, but something in it deserves a look."""
