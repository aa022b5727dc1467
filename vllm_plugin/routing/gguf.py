"""A GGUF file becomes a folder before vLLM, or vllm-gguf-plugin, looks at its name."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from vllm.logger import init_logger

from quantdock.checkpoint.store.files import locate
from quantdock.checkpoint.store.gguf import is_gguf
from quantdock.errors import UnsupportedFormat
from vllm_plugin import features

OTHER_PLUGIN = "vllm_gguf_plugin"

logger = init_logger("vllm.quantdock")


def let_other_plugin_register() -> None:
    """vLLM imports all plugins and then calls them in any order. Our wrappers must be outermost."""
    if plugin := sys.modules.get(OTHER_PLUGIN):
        with contextlib.suppress(Exception):  # vLLM will call it too, and report that
            plugin.register()


def take_files(args: Any) -> None:
    """Rewrites ``EngineArgs``, unless the other plugin is asked for or may know more than we do."""

    def folder(source: str, revision: str | None) -> str:
        token = args.hf_token
        return str(locate(source, revision, cache_dir=args.download_dir, token=token))

    draft = args.speculative_config
    if not is_gguf(source := args.model):
        source = None
    has_plugin = OTHER_PLUGIN in sys.modules
    is_asked_for = "gguf" in (args.quantization, args.load_format, args.config_format)
    if has_plugin and is_asked_for:
        if source:
            logger.info_once("quantdock: vllm-gguf-plugin serves %s, as asked", source)
        return
    if source:
        try:
            args.model = folder(source, args.revision)
        except UnsupportedFormat as error:
            if not has_plugin:
                raise
            logger.warning_once("quantdock: vllm-gguf-plugin serves this file, as %s", str(error))
            return
        way_out = "; --quantization gguf hands it to vllm-gguf-plugin" * has_plugin
        logger.info_once("quantdock: serving the GGUF file %s%s", source, way_out)
        args.served_model_name = args.served_model_name or [source]
        args.quantization = {None: "quantdock", "gguf": "quantdock"}.get(
            args.quantization, args.quantization
        )
        for option in "load_format", "config_format":
            if getattr(args, option) == "gguf":
                setattr(args, option, "auto")
    if args.tokenizer and is_gguf(args.tokenizer):
        args.tokenizer = folder(args.tokenizer, args.tokenizer_revision or args.revision)
    if isinstance(draft, dict) and is_gguf(draft.get("model") or "."):
        args.speculative_config = draft | {"model": folder(draft["model"], draft.get("revision"))}


@features.patch("vllm.engine.arg_utils:get_model_path", features.OFFLINE_GGUF)
def keep_name(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Offline, vLLM takes ORG/REPO:QUANT for the name of a repository."""
    return model if is_gguf(model) else original(model, *args, **kwargs)
