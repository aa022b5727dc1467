"""Distillation's speed and memory on a random 4-bit model of Llama-3-8B's shape.

    python -m benchmarks.quality.distilling [--memory 24GiB]

The GPU is made to look as small as ``--memory``, less what a CUDA context takes.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from rich.progress import Progress
from transformers import LlamaConfig, LlamaForCausalLM

from quantdock.checkpoint.formats import quantization_config
from quantdock.checkpoint.write.writer import CheckpointWriter
from quantdock.cli.parts.allocator import grow_gpu_memory_in_place
from quantdock.memory import parse_size
from quantdock.quantize.distillation import lessons, room
from quantdock.quantize.distillation.run import default_tokens
from quantdock.quantize.distillation.student import Student
from quantdock.quantize.distillation.training import Training
from quantdock.quantize.journal import Journal
from quantdock.quantize.model import whole
from quantdock.quantize.model.streamed_model import StreamedModel, choose_device
from quantdock.quantize.recipe import Recipe
from quantdock.quantize.rounding.grid import Precision, round_to_nearest

PRECISION = Precision(4, 128)
TOKENS = default_tokens(2)  # for the largest batches
CONTEXT_BYTES = 600 << 20
WINDOWS, LENGTH, STEPS = 64, 512, 8


def noise(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    if len(shape) == 1:
        return torch.ones(shape, device=device)
    return torch.empty(shape, device=device, dtype=dtype).normal_(0, shape[1] ** -0.5)


class RandomOriginal(StreamedModel):
    """Saves writing 16 GB."""

    def read(self, names: list[str], dtype: torch.dtype = torch.float32) -> dict:
        return {name: noise(self.sources[name].shape, self.device, dtype) for name in names}


def write_model(folder: Path, hidden: int, blocks: int, device: torch.device) -> None:
    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=128_256 * hidden // 4096,
        hidden_size=hidden,
        intermediate_size=hidden * 7 // 2,
        num_hidden_layers=blocks,
        num_attention_heads=hidden // 128,
        num_key_value_heads=hidden // 512,
    )
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in LlamaForCausalLM(config).named_parameters()}
    with CheckpointWriter(folder) as writer:
        for name, shape in shapes.items():
            values = noise(shape, device, torch.float32)
            if name.endswith("proj.weight"):
                packed = round_to_nearest(values, PRECISION, symmetric=False)
                writer.add_layer(name.removesuffix(".weight"), "gptq", packed)
            else:
                writer.add(name, values.bfloat16())
        writer.write_config(config.to_dict(), quantization_config("gptq", *PRECISION))


def limit_memory(size: int) -> None:
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])
    whole.free_bytes = lambda _: size - torch.cuda.memory_reserved()


def report(stage: str, tokens: int, start: float) -> None:
    peak = 0
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_reserved()
        torch.cuda.reset_peak_memory_stats()
    speed = tokens / (time.perf_counter() - start)
    print(f"{stage}: {speed:,.0f} tokens/s, at most {peak / 2**30:.1f} GiB", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", default="24GiB")
    parser.add_argument("--hidden", type=int, default=4096)
    parser.add_argument("--blocks", type=int, default=32)
    grow_gpu_memory_in_place()
    options, device = parser.parse_args(), choose_device(None)
    if device.type == "cuda":
        limit_memory(parse_size(options.memory, "--memory") - CONTEXT_BYTES)
    with tempfile.TemporaryDirectory() as scratch:
        write_model(folder := Path(scratch, "model"), options.hidden, options.blocks, device)
        (original := RandomOriginal(folder, device)).open_files()
        fit = room.fit(original, TOKENS, LENGTH, *PRECISION)
        recipe = Recipe(distill=lessons.EPOCHS * WINDOWS * LENGTH, sequence_length=LENGTH)
        others = recipe, Journal(Path(scratch)), Progress(disable=True)
        start = time.perf_counter()
        material = lessons.prepare(original, None, torch.empty(0), *others)
        report("Writing text and predicting it", WINDOWS * LENGTH, start)

        student = Student(original.open_another(folder), fit.is_roomy)
        recipe = Recipe(distill=TOKENS, sequence_length=LENGTH)
        training = Training(student, material, recipe, fit)
        training.step(0)
        student.tensors()
        start = time.perf_counter()
        for number in range(STEPS):
            training.step(1 + number)
        stage = f"Training {', '.join(student.trained_parts)} in batches of {fit.batch} windows"
        report(stage, STEPS * fit.batch * LENGTH, start)


if __name__ == "__main__":
    main()
