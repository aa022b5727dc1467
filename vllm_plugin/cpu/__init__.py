"""A vLLM platform that lets the CUDA wheel from PyPI serve on a machine with no accelerator."""


def detect() -> str | None:
    """The ``vllm.platform_plugins`` entry point: our platform, only where vLLM would have none."""
    from vllm.platforms import builtin_platform_plugins
    from vllm.plugins import PLATFORM_PLUGINS_GROUP, load_plugins_by_group

    plugins = load_plugins_by_group(PLATFORM_PLUGINS_GROUP)
    for probe in (*builtin_platform_plugins.values(), *plugins.values()):
        try:
            if probe is not detect and probe() is not None:
                return None
        except Exception:  # vLLM also takes a probe that fails for an absent platform
            continue
    return "vllm_plugin.cpu.platform.WheelCpuPlatform"
