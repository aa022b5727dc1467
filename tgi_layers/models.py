"""What TGI's own models can and cannot do with a packed checkpoint. Imports no TGI."""

from quantdock.checkpoint.config.names import is_router

# TGI has its own code for these. It hands every other model type to Transformers.
OWN_MODEL_TYPES = (
    *("baichuan", "bloom", "cohere", "dbrx", "deepseek_v2", "deepseek_v3", "falcon", "galactica"),
    *("gemma", "gemma2", "gemma3", "gemma3_text", "gpt2", "gpt_bigcode", "gpt_neox", "gptj"),
    *("granite", "idefics", "idefics2", "idefics3", "llama", "llava_next", "mamba", "mistral"),
    *("mixtral", "mllama", "mpt", "opt", "paligemma", "phi", "phi3", "phimoe", "qwen2"),
    *("qwen2_5_vl", "qwen2_vl", "santacoder", "starcoder2", "t5"),
)
# These read their weights in a way that suits only dense ones, so we run them on Transformers.
DENSE_ONLY_MODEL_TYPES = ("gpt2", "gpt_bigcode")
# Stock TGI orders NeoX's heads only when they are dense, and reads MPT's `.weight` directly.
MISREAD_MODEL_TYPES = (*DENSE_ONLY_MODEL_TYPES, "gpt_neox", "mpt")
BIAS_FREE_MODEL_TYPES = ("gemma", "gemma2", "gemma3_text", "llama", "mistral", "mixtral", "phi3")


def is_read_directly(layer: str) -> bool:
    """TGI reads routers, and OPT's projections, without asking its loader."""
    return is_router(layer) or layer.endswith((".project_in", ".project_out"))
