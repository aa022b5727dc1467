"""Pretending that a later release of vLLM has edited one of its functions."""

import inspect
import linecache
import re
import textwrap

from quantdock.hosting.patching import locate

A_COMMENT = r"(-> [^\n]+:\n)", r"\1    # A new remark.\n"


def rewrite(target, pattern, replacement):
    """Edit the source of ``module:function`` once, and put the result in its place."""
    owner, name = locate(target)
    function = inspect.unwrap(getattr(owner, name))
    source = textwrap.dedent(inspect.getsource(function))
    source, count = re.subn(pattern, replacement, source, count=1)
    assert count, f"{target} has no {pattern}"
    file, defined = f"<{target}>", {}
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    exec(compile(source, file, "exec"), function.__globals__, defined)
    setattr(owner, name, defined[function.__name__])
