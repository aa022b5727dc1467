"""LoRA adapters for a tiny mixture's experts, and the dense model that each one makes."""

import json

import torch
from safetensors.torch import save_file

from quantdock.checkpoint.read.reader import Checkpoint
from tests import engines
from tests.models import dequantized_model, prompt_logprobs
from tests.vllm_plugin.compare import TOKENS

RANK = 8


def write_adapter(folder, seed):
    """In the layout that PEFT gives experts that are stored one by one."""
    model, generator, tensors = dequantized_model(folder), torch.manual_seed(seed), {}
    for name, layer in Checkpoint(folder).layers.items():
        if ".experts." not in name:
            continue
        a = torch.randn(RANK, layer.in_features, generator=generator) / layer.in_features**0.5
        b = torch.randn(layer.out_features, RANK, generator=generator) / 4
        tensors |= {f"base_model.model.{name}.lora_{n}.weight": t for n, t in (("A", a), ("B", b))}
        _, _, block, _, _, expert, part = name.split(".")
        experts = model.model.layers[int(block)].mlp.experts
        gate, up = experts.gate_up_proj.data[int(expert)].chunk(2)
        {"w1": gate, "w3": up, "w2": experts.down_proj.data[int(expert)]}[part].add_(b @ a)
    (adapter := folder.parent / f"adapter-{seed}").mkdir()
    save_file(tensors, adapter / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "r": RANK,
        "lora_alpha": RANK,
        "target_modules": ["w1", "w2", "w3"],
    }
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    return adapter, prompt_logprobs(model, TOKENS)


def errors_in_one_batch(folder, env=None, **options):
    """Of two adapters and of none, each as a share of what the first adapter changes."""
    adapters, expected = zip(*(write_adapter(folder, seed) for seed in (1, 2)), strict=True)
    base = prompt_logprobs(dequantized_model(folder), TOKENS)

    def serve():
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        lora = {"max_loras": 2, "max_lora_rank": RANK, "lora_target_modules": ["experts", "o_proj"]}
        llm = engines.load(folder, enable_lora=True, **lora, **options)
        requests = [LoRARequest(path.name, i, str(path)) for i, path in enumerate(adapters, 1)]
        ids, params = (
            list(map(int, TOKENS)),
            SamplingParams(max_tokens=2, prompt_logprobs=0, detokenize=False),
        )
        prompts = [{"prompt_token_ids": ids}] * 3
        outputs = llm.generate(prompts, params, lora_request=[*requests, None], use_tqdm=False)
        steps = (zip(each.prompt_logprobs[1:], ids[1:], strict=True) for each in outputs)
        return torch.tensor([[step[token].logprob for step, token in each] for each in steps])

    found = engines.run(serve, env=env).value
    return (found - torch.stack([*expected, base])).abs().mean(1) / (
        expected[0] - base
    ).abs().mean()
