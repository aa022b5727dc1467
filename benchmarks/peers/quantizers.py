"""Quantize SmolLM2-135M-Instruct with a peer, for quality/methods.py to score.

    python -m benchmarks.peers.quantizers WORK gptqmodel-3

Run it in an environment that has the peer, after methods.py has left its calibration windows in
WORK. Each peer keeps its defaults, with our groups and zero points so that the sizes are equal.
"""

import argparse
import contextlib
import shutil
import tempfile
from pathlib import Path

import torch

from benchmarks.peers.exl3 import exl3

MODEL, GROUP_SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 64


def gptqmodel(model: str, bits: int, windows: torch.Tensor, output: Path) -> None:
    from gptqmodel import GPTQModel, QuantizeConfig

    settings = QuantizeConfig(bits=bits, group_size=GROUP_SIZE, sym=False, offload_to_disk=False)
    quantizer = GPTQModel.load(model, settings)
    rows = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in windows.tolist()]
    quantizer.quantize(rows, batch_size=4)
    quantizer.save(str(output))


def llmcompressor(model: str, bits: int, windows: torch.Tensor, output: Path) -> None:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    weights = {"num_bits": bits, "symmetric": False, "strategy": "group", "group_size": GROUP_SIZE}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    data = Dataset.from_dict({"input_ids": windows, "attention_mask": torch.ones_like(windows)})
    oneshot(
        model=model,
        recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"]),
        dataset=data,
        num_calibration_samples=len(data),
        max_seq_length=windows.shape[1],
    ).save_pretrained(output, save_compressed=True, quantization_format="pack-quantized")


def autoround(model: str, bits: int, windows: torch.Tensor, output: Path) -> None:
    from auto_round import AutoRound

    data = {"dataset": list(windows.split(1)), "nsamples": len(windows), "seqlen": windows.shape[1]}
    rounder = AutoRound(model, scheme="W4A16", bits=bits, group_size=GROUP_SIZE, sym=False, **data)
    rounder.quantize_and_save("saved", format="auto_round")
    shutil.move(next(Path("saved").rglob("config.json")).parent, output)


def main() -> None:
    peers = {each.__name__: each for each in (gptqmodel, llmcompressor, autoround, exl3)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("run", metavar="PEER-BITS", help=f"the peers are {', '.join(peers)}")
    parser.add_argument("--model", default=MODEL, help="a copy of it, if offline")
    options = parser.parse_args()
    work, (peer, bits) = options.work.absolute(), options.run.split("-")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):  # they leave logs
        peers[peer](options.model, int(bits), torch.load(work / "windows.pt"), work / options.run)


if __name__ == "__main__":
    main()
