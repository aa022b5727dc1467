"""A server that we refuse to start says why in a line. VLLM_LOGGING_LEVEL=DEBUG shows where."""

import logging
import sys
from collections.abc import Callable
from typing import Any

from quantdock.errors import QuantdockError
from quantdock.hosting.patching import wrap

_COMMAND = "vllm.entrypoints.cli.serve"
# They report a failed start from the processes that a server spawns.
_LOGGERS = "vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor"


def shorten() -> None:
    """Safe to call again. A program that makes its own engine keeps its own traceback."""
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_without_traceback)
    if _COMMAND in sys.modules:
        wrap(sys, "excepthook", _report)


def _says_it_all(error: BaseException | None) -> bool:
    """Ours, or vLLM's word that another process has already printed the cause."""
    is_relayed = type(error) in (Exception, RuntimeError) and "root cause" in str(error)
    is_debugging = logging.getLogger("vllm").isEnabledFor(logging.DEBUG)
    return (isinstance(error, QuantdockError) or is_relayed) and not is_debugging


def _without_traceback(record: logging.LogRecord) -> bool:
    if record.exc_info and "failed to start" in record.msg and _says_it_all(record.exc_info[1]):
        record.msg, record.args, record.exc_info = "error: %s", (record.exc_info[1],), None
        sys.tracebacklimit = 0  # the process is ending, and would print it once more
    return True


def _report(original: Callable[..., Any], kind: type, error: BaseException, trace: Any) -> None:
    if _says_it_all(error):
        print(f"error: {error}", file=sys.stderr)
    else:
        original(kind, error, trace)
