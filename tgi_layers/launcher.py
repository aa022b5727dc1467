"""``quantdock-tgi``: TGI's launcher with our methods added to ``--quantize``."""

import os
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence

from quantdock.checkpoint.store.files import locate, read_config
from quantdock.errors import QuantdockError
from quantdock.hosting.plan import enabled
from tgi_layers import defaults, hook
from tgi_layers.methods import METHOD_VARIABLE, OUR_METHODS, TGI_METHODS, our_method

LAUNCHER = "text-generation-launcher"
_VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


def _find(arguments: Sequence[str], flag: str) -> tuple[slice, str] | None:
    """Where a flag and its value are, as ``--flag value`` or ``--flag=value``, and the value."""
    for i, argument in enumerate(arguments):
        if argument == flag and i + 1 < len(arguments):
            return slice(i, i + 2), arguments[i + 1]
        if argument.startswith(f"{flag}="):
            return slice(i, i + 1), argument.partition("=")[2]
    return None


def _setting(arguments: Sequence[str], environment: Mapping[str, str], name: str) -> str | None:
    """Every launcher setting is a flag and a variable, and the flag wins."""
    found = _find(arguments, "--" + name.lower().replace("_", "-"))
    return found[1] if found else environment.get(name)


def translate(
    arguments: Sequence[str], environment: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """The stock launcher's arguments and environment."""
    arguments, environment = list(arguments), dict(environment)
    value = _setting(arguments, environment, "QUANTIZE")
    if method := our_method(value):
        if not enabled(hook.SWITCH_VARIABLE):
            raise QuantdockError(f"{method} needs our hook: unset {hook.SWITCH_VARIABLE}")
        while (found := _find(arguments, "--quantize")) and our_method(found[1]) == method:
            del arguments[found[0]]
        environment.pop("QUANTIZE", None)
        environment[METHOD_VARIABLE] = method
    elif value is not None:
        environment.pop(METHOD_VARIABLE, None)
        if value not in TGI_METHODS:  # a later TGI may know it, so the launcher decides
            _say(f"{value!r} is not one of the methods that we add: {', '.join(OUR_METHODS)}")
    if {"-h", "--help", "-V", "--version"}.isdisjoint(arguments):
        environment.update(_lost_defaults(arguments, environment))
    return arguments, environment


def _lost_defaults(arguments: Sequence[str], environment: Mapping[str, str]) -> dict[str, str]:
    def setting(name: str) -> str | None:
        return _setting(arguments, environment, name)

    if not (model := setting("MODEL_ID")):
        return {}
    try:
        folder = locate(model, setting("REVISION"), weights=False)
        config = read_config(folder)
    except QuantdockError as error:  # the launcher has its own tokens and caches to try
        _say(str(error))
        return {}
    if not defaults.is_discarded(config, folder / "config.json"):
        return {}

    attention = environment.get("ATTENTION") or defaults.default_attention(config)
    has_adapters = setting("LORA_ADAPTERS") is not None
    caching = environment.get("PREFIX_CACHING")
    restored = {
        "ATTENTION": attention,
        "PREFIX_CACHING": caching
        or defaults.default_prefix_caching(config, attention, has_adapters),
    }
    if setting("MAX_BATCH_PREFILL_TOKENS") is None:
        shards = _shard_count(setting("NUM_SHARD"), setting("SHARDED"), environment)
        restored["MAX_BATCH_PREFILL_TOKENS"] = str(defaults.default_prefill_tokens(config, shards))
    return restored


def _shard_count(count: str | None, sharded: str | None, environment: Mapping[str, str]) -> int:
    if count and count.isdecimal():
        return int(count)
    devices = next((environment[name] for name in _VISIBLE_DEVICES if name in environment), "")
    return 1 if sharded == "false" else devices.count(",") + 1


def _say(message: str) -> None:
    print(f"quantdock-tgi: {message}", file=sys.stderr, flush=True)


def main() -> None:
    if not {"-h", "--help"}.isdisjoint(sys.argv[1:]):
        print(f"quantdock-tgi runs {LAUNCHER}, and adds to --quantize: {', '.join(OUR_METHODS)}\n")
    if (launcher := shutil.which(LAUNCHER)) is None:
        _say(f"{LAUNCHER} is not on PATH: install quantdock in TGI's image or environment")
        sys.exit(127)
    try:
        arguments, environment = translate(sys.argv[1:], os.environ)
    except QuantdockError as error:
        _say(str(error))
        sys.exit(2)
    sys.stdout.flush()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execve(launcher, [LAUNCHER, *arguments], environment)
