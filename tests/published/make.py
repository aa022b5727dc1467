"""Quantize with the real writers, and record how each decodes its own files.

    python make.py WRITER OUTPUT [--everything] [--only TEXT]

It runs in the writers' environments (`make published`), so it imports nothing of ours.
"""

import argparse
import copy
import hashlib
import json
import re
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {
    **dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], 64),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads"], 2),
    "head_dim": 32,
    "num_hidden_layers": 1,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
}
FAMILIES = {
    "llama": {},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "mixtral": {"num_local_experts": 2, "num_experts_per_tok": 1},
}
STACKED = {
    "gpt_oss": FAMILIES["mixtral"] | {"tie_word_embeddings": False},
    "llama4_text": FAMILIES["mixtral"] | {"intermediate_size_mlp": 64},
}
KEPT_EXPERTS = {"ct-w4": "mixtral", "ct-mixed": "qwen3_moe", "ar-w4-gptq": "qwen3_moe"}
GATE, UP, DOWN = (
    rf"re:.*({a}_proj|{b})$" for a, b in [("gate", "w1"), ("up", "w3"), ("down", "w2")]
)
Q, K, V, OUT = (f"re:.*{part}_proj$" for part in "qkvo")


def integers(bits, size=32, symmetric=True, **more):
    shape = {"strategy": "group", "group_size": size} if size else {"strategy": "channel"}
    return {"num_bits": bits, "type": "int", "symmetric": symmetric, **shape, **more}


def fp8(strategy, **more):
    return {"num_bits": 8, "type": "float", "strategy": strategy, **more}


def group(weights, *targets, **more):
    if isinstance(weights, str):
        from compressed_tensors.quantization import preset_name_to_scheme

        return preset_name_to_scheme(weights, [*targets] or ["Linear"])
    return {"targets": [*targets] or ["Linear"], "weights": weights, **more}


def llm_compressor_variants(block):
    block = fp8("block", block_structure=[block, block])
    return {
        "ct-w4": [group(integers(4))],
        "ct-w4-asymmetric": [group(integers(4, symmetric=False, actorder="weight"))],
        "ct-w8-channel": [group(integers(8, None))],
        "ct-widths": [
            group(integers(2, symmetric=False), Q),
            group(integers(3), K),
            group(integers(3, None, symmetric=False), V),
            group(integers(5, symmetric=False), OUT),
            group(integers(6, None), GATE),
            group(integers(7, symmetric=False), "model.layers.0.mlp.down_proj", DOWN),
            group(integers(8, symmetric=False)),
        ],
        "ct-embedding": [group(integers(4)), group(integers(8, None), "Embedding")],
        "ct-w8a8": [group("W8A8")],
        "ct-fp8": [group(fp8("channel"))],
        "ct-fp8-static": [group("FP8")],
        "ct-nvfp4": [group("NVFP4A16")],
        "ct-nvfp4-w4a4": [group("NVFP4")],
        "ct-mxfp4": [group("MXFP4A16")],
        "ct-mixed": [
            group(block, Q, K),
            group("MXFP8A16", V),
            group("MXFP4A16", OUT),
            group("NVFP4A16", GATE, UP),
            group(integers(4), DOWN),
        ],
    }


def old_llm_compressor_variants(_):
    """Newer releases dropped `actorder: group`, and let odd widths straddle words."""
    widths = [
        group(integers(3), Q, K, V),
        group(integers(3, symmetric=False), OUT),
        group(integers(5), GATE, UP),
        group(integers(6, symmetric=False), DOWN),
    ]
    return {
        "ct-old-actorder": [group(integers(4, actorder="group"))],
        "ct-old-widths": widths,  # a byte for each weight, unless packing is asked for
        "ct-old-packed-widths": widths,
    }


def auto_round_variants(block):
    widths = {"q_proj": 2, "k_proj": 3, "v_proj": 5, "o_proj": 16, "gate_proj": 8, "up_proj": 7}
    mixed = {name: {"bits": bits} for name, bits in widths.items()}
    mixed["down_proj"] = {"group_size": 64}
    w4 = {"scheme": "W4A16", "group_size": 32}
    return {
        "ar-w4-gptq": ("auto_round:auto_gptq", w4),
        "ar-w4-awq": ("auto_round:auto_awq", w4 | {"sym": False}),
        "ar-w4-gptqmodel": ("auto_round:gptqmodel", w4 | {"sym": False}),
        "ar-widths": ("auto_round", w4 | {"layer_config": mixed}),
        "ar-w3-asymmetric": ("auto_round", w4 | {"bits": 3, "sym": False}),
        "ar-nvfp4": ("auto_round", {"scheme": "NVFP4"}),
        "ar-mxfp4": ("auto_round", {"scheme": "MXFP4"}),
        "ar-fp8": ("auto_round", {"scheme": "FP8_STATIC"}),
        "fp8-block": ("fp8", {"scheme": "FP8_BLOCK", "group_size": (block, block)}),
    }


def modelopt_variants(block):
    """A preset, and perhaps a second one for attention, which then has an FP8 KV cache too."""
    presets = {
        "mo-fp8": ["FP8_DEFAULT"],
        "mo-fp8-channel": ["FP8_PER_CHANNEL_PER_TOKEN"],
        "mo-nvfp4": ["NVFP4_DEFAULT"],
        "mo-nvfp4-w4a16": ["W4A16_NVFP4"],
        "mo-mixed": ["NVFP4_DEFAULT", "FP8_DEFAULT"],
        "mo-mxfp8": ["MXFP8_DEFAULT"],
        "mo-mxfp4": ["MXFP4_DEFAULT"],
        "mo-int8": ["INT8_WEIGHT_ONLY"],
    }
    return presets | {"mo-fp8-block": ["FP8_2D_BLOCKWISE_WEIGHT_ONLY"]} if block == 128 else presets


def source(family, folder):
    """A dense model in bfloat16. In a tiny one, every layer keeps its input's size."""
    if family == "smollm2":
        model, tokenizer = (
            AutoModelForCausalLM.from_pretrained(SMOL),
            AutoTokenizer.from_pretrained(SMOL),
        )
    else:
        from tokenizers import Tokenizer, models

        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(family, **TINY | (FAMILIES | STACKED)[family])
        )
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.data.normal_(std=parameter.shape[-1] ** -0.5)
        letters = Tokenizer(models.BPE({chr(32 + i): i for i in range(64)}, [], unk_token=" "))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, pad_token=" ", eos_token='"')
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def calibration():
    return torch.randint(3, 64, (8, 32), generator=torch.Generator().manual_seed(0))


def stored(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def with_llm_compressor(dense, groups, folder):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier

    settings = {
        "config_groups": {f"group_{i}": each for i, each in enumerate(groups)},
        "ignore": ["lm_head", r"re:.*\.gate$"],
    }
    is_static = "static" in folder.name or "w4a4" in folder.name
    if "static" in folder.name:
        settings["kv_cache_scheme"] = fp8("tensor")
    orders = (each["weights"].get("actorder") for each in groups if isinstance(each, dict))
    order = next(filter(None, orders), None)
    recipe = GPTQModifier(**settings, actorder=order) if order else QuantizationModifier(**settings)
    tokens = calibration()
    data = Dataset.from_dict({"input_ids": tokens, "attention_mask": torch.ones_like(tokens)})
    needs = {"dataset": data, "num_calibration_samples": len(data)} if order or is_static else {}
    model = oneshot(model=str(dense), recipe=recipe, precision="bfloat16", **needs)
    packing = {"quantization_format": "pack-quantized"} if "packed" in folder.name else {}
    model.save_pretrained(folder, save_compressed=True, **packing)
    return decoded_by_compressed_tensors(folder)


def decoded_by_compressed_tensors(folder):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    stated = json.loads((folder / "config.json").read_text())["quantization_config"]
    config, tensors = QuantizationConfig.model_validate(stated), stored(folder)
    schemes = {target: each for each in config.config_groups.values() for target in each.targets}
    for layer in [n.removesuffix(".weight_scale") for n in tensors if n.endswith(".weight_scale")]:
        named = [t for t in schemes if t.startswith("re:") and re.match(t[3:], layer)]
        scheme = schemes[named[0] if named else "Embedding" if "embed" in layer else "Linear"]
        own = {n.rpartition(".")[2]: t for n, t in tensors.items() if n.startswith(f"{layer}.")}
        compressor = BaseCompressor.get_value_from_registry(scheme.format or config.format)
        if hasattr(compressor, "decompress_weight"):
            yield layer, compressor(config).decompress_weight(own, scheme.weights)
        else:
            yield layer, compressor.decompress(own, scheme)["weight"]


def with_auto_round(dense, variant, folder):
    from auto_round import AutoRound

    packing, settings = variant
    data = {"dataset": list(calibration().split(1)), "nsamples": 8, "seqlen": 32}
    rounder = AutoRound(
        str(dense), iters=0, disable_opt_rtn=True, disable_model_free=True, **data, **settings
    )
    with tempfile.TemporaryDirectory() as scratch:
        rounder.quantize_and_save(scratch, format=packing)
        shutil.copytree(next(Path(scratch).rglob("config.json")).parent, folder)
    return decoded_by_auto_round(folder)


def decoded_by_auto_round(folder):
    tensors = stored(folder)
    if "fp8-block" in folder.name:
        from auto_round.utils.weight_handler import _dequant_fp8_linear_weight

        block = json.loads((folder / "config.json").read_text())["quantization_config"][
            "weight_block_size"
        ]
        for name in [name for name in tensors if name.endswith("_scale_inv")]:
            codes = tensors[name.removesuffix("_scale_inv")]
            yield name.rpartition(".")[0], _dequant_fp8_linear_weight(codes, tensors[name], block)
        return
    if "awq" in folder.name:
        from auto_round.export.export_to_awq.utils import dequantize_gemm

        for layer in [n.removesuffix(".qweight") for n in tensors if n.endswith(".qweight")]:
            parts = (tensors[f"{layer}.{part}"] for part in ("qweight", "qzeros", "scales"))
            yield layer, dequantize_gemm(*parts, 4, 32).T
        return
    from transformers import AutoRoundConfig

    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype="auto", quantization_config=AutoRoundConfig(backend="torch")
    )
    for layer, module in model.named_modules():
        if hasattr(module, "dequant_weight_online"):
            yield layer, module.dequant_weight_online()
        elif hasattr(module, "qweight"):
            module.scales = tensors[
                f"{layer}.scales"
            ]  # Transformers cast them to the model's dtype
            yield layer, module(torch.eye(module.infeatures)).T.half()


def with_modelopt(dense, presets, folder):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    config, *others = (copy.deepcopy(getattr(mtq, f"{name}_CFG")) for name in presets)
    for other in others:
        entries = (each for each in other["quant_cfg"] if "cfg" in each)
        config["quant_cfg"] += [
            each | {"quantizer_name": f"*self_attn{each['quantizer_name']}"} for each in entries
        ]
        config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    model = AutoModelForCausalLM.from_pretrained(dense)
    # On a CPU it cannot round activations to four bits, but it only has to observe them.
    mtq.quantize(model, config, lambda model: model(calibration()))
    export_hf_checkpoint(model, export_dir=folder)
    return decoded_by_modelopt(folder)


def decoded_by_modelopt(folder):
    tensors = stored(folder)
    for name in [name for name in tensors if name.endswith("weight_scale")]:
        stem, scale = name.removesuffix("weight_scale"), tensors[name]
        second = tensors.get(f"{name}_2")
        if stem.endswith("."):
            yield stem[:-1], modelopt_weight(tensors[f"{stem}weight"], scale, second)
            continue
        owner, _, kind = stem[:-1].rpartition(".")  # a stack of [inputs, outputs]
        for i, codes in enumerate(tensors[stem[:-1]]):
            own = scale[i].T.contiguous() if scale.ndim else scale
            yield f"{owner}.{i}.{kind}", modelopt_weight(codes.T.contiguous(), own, second)


def modelopt_weight(codes, scale, second):
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization import qtensor

    shape = torch.Size([len(codes), codes.shape[1] * (1 + (codes.dtype == torch.uint8))])
    if second is not None:
        kind, more = qtensor.NVFP4QTensor, {"double_scale": second, "block_sizes": {-1: 16}}
    elif scale.dtype == torch.uint8:
        kind = qtensor.MXFP4QTensor if codes.dtype == torch.uint8 else qtensor.MXFP8QTensor
        more = {"block_sizes": {-1: 32}}
    elif scale.ndim == 4:
        kind, more, scale = (
            qtensor.FP8QTensor,
            {"block_sizes": {-1: 128, -2: 128}},
            scale[:, 0, :, 0],
        )
    else:
        name = "int8_wo" if codes.dtype == torch.int8 else "fp8"
        scale = scale[:, None] if name == "fp8" and scale.ndim else scale
        return from_quantized_weight(codes, scale, name, torch.float32)
    return kind(shape, torch.float32, codes).dequantize(torch.float32, scale=scale, **more)


def record(decoded, folder, package):
    """A digest for each layer; adding zero makes the two signs of zero one."""
    layers, samples = {}, {}
    for layer, weight in decoded:
        weight = weight.detach()
        values = (weight.float() + 0.0).contiguous().numpy().tobytes()
        layers[layer] = [
            str(weight.dtype).removeprefix("torch."),
            hashlib.sha256(values).hexdigest()[:16],
        ]
        if re.match("ar-nvfp4|mo-nvfp4|mo-mixed", folder.name):  # the last bit can differ
            samples[layer] = weight[: 1 if package == "nvidia-modelopt" else 4].clone()
    summary = {"writer": f"{package} {version(package)}", "layers": layers}
    (folder / "decoded.json").write_text(json.dumps(summary) + "\n")
    if samples:
        save_file(samples, folder / "decoded.samples")


WRITERS = {
    "llm-compressor": ("llmcompressor", llm_compressor_variants, with_llm_compressor),
    "old-llm-compressor": ("llmcompressor", old_llm_compressor_variants, with_llm_compressor),
    "auto-round": ("auto-round", auto_round_variants, with_auto_round),
    "modelopt": ("nvidia-modelopt", modelopt_variants, with_modelopt),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("writer", choices=WRITERS)
    parser.add_argument("output", type=Path)
    parser.add_argument("--everything", action="store_true", help="on SmolLM2 and on experts")
    parser.add_argument("--only", default="", help="a pattern for the folders to make")
    options = parser.parse_args()
    package, variants, write = WRITERS[options.writer]
    larger = ["qwen3_moe", "smollm2", *(STACKED if options.writer == "modelopt" else ())]
    for family in larger if options.everything else FAMILIES:
        with tempfile.TemporaryDirectory() as dense:
            source(family, dense)
            for name, variant in variants(128 if family == "smollm2" else 32).items():
                folder = options.output / (name if family == "llama" else f"{name}-{family}")
                is_wanted = options.everything or family in ("llama", KEPT_EXPERTS.get(name))
                if options.writer == "modelopt":
                    kept = ("mo-fp8", "mo-nvfp4") if family in STACKED else [name]
                    is_wanted &= name in (kept if options.everything else ["mo-mixed"])
                if not is_wanted or not re.search(options.only, folder.name):
                    continue
                shutil.rmtree(folder, ignore_errors=True)
                record(write(dense, variant, folder), folder, package)
                shutil.rmtree(folder / ".cache", ignore_errors=True)
                for file in folder.iterdir():
                    if not re.match(r"config|(hf_)?quant\w*_config|model|decoded", file.name):
                        file.unlink()
                if family == "smollm2":
                    AutoTokenizer.from_pretrained(dense).save_pretrained(folder)


if __name__ == "__main__":
    main()
