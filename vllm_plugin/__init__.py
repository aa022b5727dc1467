"""quantdock's vLLM plugin."""

import logging


def register() -> None:
    """The ``vllm.general_plugins`` entry point, which runs in every process of every engine."""
    try:
        from vllm_plugin import config, host_kernels, patches
        from vllm_plugin.planning import patches as planning

        config.register_methods()
        patches.install()
        host_kernels.register_host_kernels()
        planning.install()
    except Exception:  # an exception here would stop the engine for every model
        logging.getLogger("quantdock").exception(
            "quantdock could not register with this vLLM; it supports vLLM 0.35"
        )
