"""quantdock's vLLM plugin."""

import logging
import sys


def register() -> None:
    """The ``vllm.general_plugins`` entry point, which runs in every process of every engine."""
    try:
        from vllm_plugin import features, gptqmodel, patches
        from vllm_plugin.planning import refusals
        from vllm_plugin.routing import gguf

        refusals.shorten()
        gguf.let_other_plugin_register()
        patches.install()
        if "gptqmodel" in sys.modules:  # it is what starts this engine
            patches.install(gptqmodel.generate)
            gptqmodel.stop_engines_at_exit()
        with features.failing_safe(features.PACKED):
            from vllm_plugin import config

            config.register_methods()
        with features.failing_safe(features.LOW_BIT_CACHE):
            from vllm_plugin import attention

            attention.register()
        with features.failing_safe(features.METRICS):
            from vllm_plugin import monitoring

            monitoring.register()
    except Exception:  # an exception here would stop the engine for every model
        logging.getLogger("quantdock").exception("quantdock could not register with this vLLM")
