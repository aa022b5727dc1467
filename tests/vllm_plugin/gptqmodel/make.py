"""Write the checkpoints beside this file with real GPTQModel.

    python -m tests.vllm_plugin.gptqmodel.make

``expected.json`` holds Transformers' log-probabilities on the weights as GPTQModel decodes them.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import torch

from tests.models import prompt_logprobs, save_dense, tiny_model

HERE = Path(__file__).parent
RECIPES = {
    "w2": {"bits": 2, "desc_act": False},
    "w3": {"bits": 3, "desc_act": False},
    "w4_act_order": {"bits": 4, "desc_act": True, "act_group_aware": False},
}
KEPT = ("config.json", "quantize_config.json", "model.safetensors")


def main():
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    tokens = torch.randint(3, 256, (17, 96), generator=torch.Generator().manual_seed(0)).tolist()
    calibration = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in tokens[1:]]
    expected = {"tokens": tokens[0]}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # GPTQModel leaves logs where it runs
        model = tiny_model(
            hidden_size=64, intermediate_size=128, num_attention_heads=2, num_key_value_heads=1
        )
        save_dense(model.half(), "dense")
        for name, recipe in RECIPES.items():
            settings = QuantizeConfig(group_size=32, sym=False, offload_to_disk=False, **recipe)
            quantizer = GPTQModel.load("dense", settings, dtype=torch.float16)
            quantizer.quantize(calibration, batch_size=4)
            quantizer.save(name)
            (HERE / name).mkdir(exist_ok=True)
            for file in KEPT:
                shutil.copyfile(Path(name, file), HERE / name / file)
            read = GPTQModel.load(name, backend=BACKEND.TORCH, device="cpu", dtype=torch.float16)
            for layer, module in read.model.named_modules():
                if hasattr(module, "qweight"):
                    model.get_submodule(layer).weight.data = module.dequantize_weight().T
            scores = prompt_logprobs(model.float(), tokens[0])
            expected[name] = [round(score, 4) for score in scores.tolist()]
    (HERE / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
