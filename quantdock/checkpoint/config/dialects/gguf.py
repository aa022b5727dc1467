"""The label of a folder that stands for a GGUF file, in which each tensor names its own type."""

from quantdock.checkpoint.config.section import Configs
from quantdock.checkpoint.config.spec import Spec
from quantdock.checkpoint.store.gguf import LABEL


def read(_: Configs) -> Spec:
    return Spec("gguf", LABEL)
