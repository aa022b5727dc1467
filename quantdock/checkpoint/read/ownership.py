"""Whether a host should hand a folder to us."""

from pathlib import Path

from quantdock.checkpoint.config.reading import may_be_ours, read_spec
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.read.recognition import with_format_of_tensors
from quantdock.checkpoint.store.stacks import unstacked
from quantdock.checkpoint.store.tensors import TensorFiles
from quantdock.errors import DamagedFile, QuantdockError, UnsupportedFormat


def holds_packed_layers(folder: Path) -> bool:
    """Whether a folder is ours to load. Someone else's model is never an error here."""
    try:
        spec = read_spec(folder)
    except UnsupportedFormat:
        return False
    except QuantdockError:
        if may_be_ours(folder):
            raise
        spec = None
    if spec is not None:
        return not spec.schemes or _opens(folder)
    try:
        spec = with_format_of_tensors(None, unstacked(TensorFiles(folder).headers))
    except QuantdockError:
        return False
    return spec is not None


def _opens(folder: Path) -> bool:
    """For formats that hosts read too, and of which they may know more than we do."""
    try:
        return bool(Checkpoint(folder).layers)
    except DamagedFile:
        raise
    except QuantdockError:
        return False
