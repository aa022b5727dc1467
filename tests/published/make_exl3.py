"""Quantize a tiny Llama to EXL3 with the real GPTQModel, which needs a GPU and nvcc.

python -m tests.published.make_exl3 tests/published/exl3
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from tests.models import save_dense, tiny_model

SIZE = 128  # the least that EXL3 takes unpadded
VARIANTS = {
    "w2": {"bits": 2, "codebook": "3inst"},
    "w3": {"bits": 3, "codebook": "mcg"},
    "w4": {"bits": 4, "codebook": "mul1"},
    "mixed": {
        "bits": 3,
        "codebook": "mul1",
        "dynamic": {
            r"+:.*k_proj": {"bits": 5},
            r"+:.*v_proj": {"bits": 6, "codebook": "mcg"},
            r"+:.*up_proj": {"bits": 2},
        },
    },
}


def original():
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "vocab_size"], SIZE)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    model = tiny_model("llama", num_hidden_layers=1, tie_word_embeddings=True, **sizes, **heads)
    generator = torch.Generator().manual_seed(0)  # so that no release of Transformers changes it
    for _, parameter in sorted(model.named_parameters()):
        if parameter.ndim == 2:
            parameter.data = 0.08 * torch.randn(parameter.shape, generator=generator)
    return model.half()


def main(output):
    from gptqmodel import GPTQModel
    from gptqmodel.quantization.config import EXL3Config

    windows = torch.randint(3, SIZE, (32, 128), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in windows.tolist()]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):  # it leaves logs
        dense = save_dense(original(), Path("dense"))
        for name, settings in VARIANTS.items():
            model = GPTQModel.load(str(dense), EXL3Config(offload_to_disk=False, **settings))
            model.quantize(rows, batch_size=8)
            model.save(name)
            (output / name).mkdir(parents=True, exist_ok=True)
            for file in "config.json", "quantize_config.json", "model.safetensors":
                shutil.copy(Path(name, file), output / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
