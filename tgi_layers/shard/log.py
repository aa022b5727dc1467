"""Our records and warnings in TGI's log."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from unittest import mock

from quantdock.errors import CheckpointWarning
from tgi_layers.server import PACKAGE

logger = logging.getLogger("quantdock")


class _TgiHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # TGI's filter drops records from any other package.
        log = import_module("loguru").logger.patch(lambda entry: entry.update(name=PACKAGE))
        if os.environ.get("RANK", "0") == "0":
            log.log(record.levelname, record.getMessage())


@contextmanager
def logging_to_tgi() -> Iterator[None]:
    """The launcher shows only what reaches TGI's own logger."""
    logger.setLevel(logging.INFO)
    show = warnings.showwarning

    def show_in_log(message: Any, category: type[Warning], *rest: Any, **named: Any) -> None:
        if issubclass(category, CheckpointWarning):
            logger.warning("quantdock: %s", message)
        else:
            show(message, category, *rest, **named)

    with (
        mock.patch.multiple(logger, handlers=[*logger.handlers, _TgiHandler()], propagate=False),
        mock.patch.object(warnings, "showwarning", show_in_log),
    ):
        yield
