"""What ``cuda-8bit`` does to real models' predictions. Needs a Hopper card.

    python -m benchmarks.quality.activations DENSE PACKED ... --text FILE

For each packed model: its KL divergence from the dense one with 16-bit and with 8-bit activations,
and that of the second from the first. All are in float16, on 32 windows of 512 tokens.
"""

import argparse
import os
from pathlib import Path
from typing import Any

from quantdock.kernels import KERNEL_VARIABLE
from quantdock.modeling import evaluation, load_model


def logits_on(kernel: str, folder: Path) -> Any:
    os.environ[KERNEL_VARIABLE] = kernel
    return evaluation.logits_of(load_model(folder, dtype="float16", device_map="cuda"))


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("dense", type=Path)
    parser.add_argument("packed", nargs="+", type=Path)
    parser.add_argument("--text", type=Path, required=True)
    args = parser.parse_args()
    tokenizer, dense = evaluation.load_tokenizer(args.dense), logits_on("cuda", args.dense)
    windows = evaluation.text_windows(tokenizer, args.text.read_text(), 512, 32, args.text)
    print(f"{'':24}  16 bits   8 bits  between")
    for folder in args.packed:
        wide, narrow = (logits_on(kernel, folder) for kernel in ("cuda", "cuda-8bit"))
        pairs = (wide, dense), (narrow, dense), (narrow, wide)
        found = (evaluation.measure(windows, *pair).kl_divergence for pair in pairs)
        print(f"{folder.name:24}", *(f"{kl:8.4f}" for kl in found), flush=True)


if __name__ == "__main__":
    main()
