"""The one error and the one warning that quantdock raises on purpose."""


class QuantdockError(ValueError):
    """Bad input or an unsupported request. The message is one line: the place, the cause, the way out."""


class CheckpointWarning(UserWarning):
    """A checkpoint loads, but something in it deserves a look."""
