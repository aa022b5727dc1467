"""Time each quantizer on one random block of Llama-3-8B's size, through the real driver.

    python -m benchmarks.quality.block [--samples N] [--json FILE]

The time is the block's alone: both hidden-state streams, the method, and saving for resumption.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import torch
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from quantdock.quantize import driver
from quantdock.quantize.data.text import TextSource
from quantdock.quantize.passes import Passes
from quantdock.quantize.recipe_file import load_recipe

VOCABULARY = 20_000  # enough distinct tokens for inputs of full rank
FIRST_CHARACTER = 0x4E00


def write_model(folder: Path, hidden: int, device: str) -> None:
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        intermediate_size=hidden * 7 // 2,
        num_hidden_layers=1,
        num_attention_heads=hidden // 128,
        num_key_value_heads=hidden // 512,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    with torch.device(device):
        LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    characters = {chr(FIRST_CHARACTER + i): i for i in range(VOCABULARY)}
    backend = Tokenizer(models.BPE(characters, []))
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=["rtn", "awq", "rotorquant", "omniquant"])
    parser.add_argument("--samples", type=int, help="windows of 512 tokens; by default 280")
    parser.add_argument("--hidden", type=int, default=4096)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)

    seconds, advance = [], Passes._pass_through

    def timed(*arguments):
        start = time.perf_counter()
        advance(*arguments)  # ends by copying to the host, so the GPU has finished
        seconds.append(time.perf_counter() - start)

    Passes._pass_through = timed
    results = {"device": torch.cuda.get_device_name() if device == "cuda" else "cpu"}
    with tempfile.TemporaryDirectory() as scratch:
        source, text = Path(scratch, "dense"), Path(scratch, "text.txt")
        write_model(source, options.hidden, device)
        points = range(FIRST_CHARACTER, FIRST_CHARACTER + VOCABULARY)
        characters = random.Random(0).choices(points, k=512 * ((options.samples or 280) + 8))
        text.write_text("".join(map(chr, characters)), encoding="utf-8")
        for method in options.methods:
            recipe = load_recipe(
                method=method,
                samples=None if method == "rtn" else options.samples,
                own_text=0,
                distill=0,
            )
            if device == "cuda":
                torch.cuda.reset_peak_memory_stats()
            run = driver.Run(source, recipe, calibration=[TextSource(text)])
            report = run.quantize(Path(scratch, method), allow_damage=True)
            peak = torch.cuda.max_memory_allocated() if device == "cuda" else 0
            results[method] = {
                "seconds": round(seconds[-1], 2),
                "peak_gpu_gib": round(peak / 2**30, 1),
                "kl_divergence": round(report.kl_divergence, 5),
            }
            print(method, results[method], flush=True)
            if options.json:
                options.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
