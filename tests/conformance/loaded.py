"""What vLLM made of a folder. Each function runs in a process of its own."""

import torch

from quantdock.bench.server import free_port
from tests import engines
from tests.conformance import images
from tests.vllm_plugin.compare import tokens_and_logprobs

TOKENS = torch.randint(40, 90, (20,), generator=torch.Generator().manual_seed(0)).tolist()
OPTIONS = {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 2, "skip_tokenizer_init": True}


def weights(folder, draft=None):
    """What each layer computes, and every other tensor; then the model's kinds.

    With ``draft``, which is a speculative config, they are the draft model's.
    """
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.model_executor.model_loader import get_model

    from vllm_plugin.cpu.worker import supply_layers

    supply_layers()
    config = EngineArgs(str(folder), **OPTIONS).create_engine_config()
    if draft:  # added late, because vLLM refuses to run one on a CPU
        config.speculative_config = EngineArgs(
            str(folder), speculative_config=draft
        ).create_speculative_config(config.model_config, config.parallel_config)
    with set_current_vllm_config(config), torch.no_grad():
        init_distributed_environment(1, 0, f"tcp://127.0.0.1:{free_port()}", 0, "gloo")
        initialize_model_parallel(1, 1)
        own = config.speculative_config.draft_model_config if draft else None
        model = get_model(vllm_config=config, model_config=own)
        return dict(_effective(model)), _kinds(config.model_config), _packed_share(model)


def _effective(model):
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase

    for name, layer in model.named_modules():
        own = dict(layer.named_parameters(recurse=False)) | dict(layer.named_buffers(recurse=False))
        if ".packed." in f"{name}.":
            continue
        if isinstance(layer, RoutedExperts):
            experts = torch.arange(layer.global_num_experts).repeat(8)[:, None]
            x = torch.randn(len(experts), layer.hidden_size, generator=torch.manual_seed(0))
            shared = {"shared_experts": None, "shared_experts_input": None}
            yield name, layer.quant_method.apply(layer, x, x[:, :1].abs(), experts, **shared)
            own = {key: each for key, each in own.items() if not key.startswith(("w13_", "w2_"))}
        elif isinstance(layer, LinearBase) and own.get("weight", torch.eye(1)).ndim < 3:
            inputs = getattr(layer, "input_size_per_partition", layer.input_size)
            identity = torch.eye(inputs, dtype=layer.params_dtype)
            yield name, layer.quant_method.apply(layer, identity, None)
            own.pop("weight", None)
        for key, tensor in own.items():
            if not tensor.is_meta and tensor.numel() < 1 << 20:  # not long rotary tables
                yield f"{name}.{key}", tensor.data


def _kinds(model):
    pooling = "classifier" if "Classification" in model.architectures[0] else "embedder"
    kinds = {
        "experts": model.is_moe,
        "hybrid": model.is_hybrid or model.is_attention_free,
        "latent attention": model.use_mla,
        "multimodal": model.is_multimodal_model,
        pooling: model.runner_type == "pooling",
    }
    return [kind for kind, applies in kinds.items() if applies]


def _packed_share(model):
    """How many layers run on our kernels, and whether any experts are dense."""
    layouts = [module.layout for module in model.modules() if "layout" in vars(module)]
    bits = [getattr(layout, "bits", None) for layout in layouts]
    return bits.count(4), 16 in bits


def outputs(folder, is_multimodal):
    """Log-probabilities of a prompt and of what greedily follows it, or the pooled output."""
    from vllm import SamplingParams

    text_only = {"language_model_only": True} if is_multimodal else {}
    options = OPTIONS | text_only | {"skip_tokenizer_init": is_multimodal}
    llm = engines.load(folder, **options, kv_cache_memory_bytes=64 << 20)
    prompt = {"prompt_token_ids": TOKENS}
    if llm.model_config.runner_type == "pooling":
        (output,) = llm.encode(prompt, pooling_task=min(llm.supported_tasks), use_tqdm=False)
        return output.outputs.data.flatten()
    params = SamplingParams(
        max_tokens=4,
        temperature=0,
        ignore_eos=True,
        prompt_logprobs=0,
        logprobs=0,
        detokenize=False,
    )
    (output,) = llm.generate(prompt, params, use_tqdm=False)
    return tokens_and_logprobs(output)[1]


def outputs_for_an_image(folder):
    limits = {"limit_mm_per_prompt": {"image": 1, "video": 0, "audio": 0}, "max_model_len": 2048}
    options = OPTIONS | limits | {"skip_tokenizer_init": False, "skip_mm_profiling": True}
    return images.in_vllm(engines.load(folder, **options, kv_cache_memory_bytes=256 << 20))
