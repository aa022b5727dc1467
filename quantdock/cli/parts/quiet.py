"""Keeps other packages' notes to their own developers out of a command's output."""

import logging


def hush_imports() -> None:
    # Transformers imports torchao if it is installed, and torch then warns of its old calls.
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)
