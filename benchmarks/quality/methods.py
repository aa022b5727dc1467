"""Quality against bits per weight on SmolLM2-135M-Instruct, for every method.

    python -m benchmarks.quality.methods WORK --text eval.txt --code code.txt \\
        [--calibration calibration.txt] [--rounding-only] [--runs NAME...]

Each model and its figures stay in the folder WORK, and what is already there is not redone.
A run is METHOD-BITS, mix-SIZE for a mix of widths, whole-BITS-GROUP for one width with the
embedding packed too, or a folder that peers/quantizers.py has made. Each text is scored as
`quantdock eval` scores it: up to 32 windows of 512 tokens, in float32. The chats are its own.
"""

import argparse
import json
import time
from pathlib import Path

import torch

from quantdock.checkpoint.formats import write_layer
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.store.files import locate
from quantdock.modeling import evaluation, load_model
from quantdock.quantize import driver
from quantdock.quantize.data.calibration import read_windows
from quantdock.quantize.data.scored_text import scored_windows
from quantdock.quantize.data.standard import standard_texts
from quantdock.quantize.data.text import TextSource
from quantdock.quantize.recipe_file import load_recipe
from quantdock.quantize.rounding.data_free import quantize_uncalibrated

MODEL, GROUP_SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 64
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUNDING_ONLY = {"samples": 32, "own_text": 0, "distill": 0}  # as the peers work
RUNS = [
    *(
        f"{method}-{bits}"
        for method in ("trellis", "rotorquant", "omniquant", "rtn")
        for bits in (4, 3, 2)
    ),
    *(f"{method}-{bits}" for method in ("paper", "at_load") for bits in (4, 3)),
    "awq-4",
    *(f"mix-{size}MB" for size in (45, 57, 75)),
    *(f"whole-{setting}" for setting in ("2-32", "3-64", "4-64")),
]


def settings_of(run: str) -> dict:
    method, value, *group = run.split("-")
    if method == "mix":
        return {"size": value}
    settings = {"bits": int(value), "group_size": int(group[0]) if group else GROUP_SIZE}
    if method == "trellis":
        return settings | {"method": "rotorquant", "codebook": "trellis"}
    if method == "whole":
        return settings | {"embedding_bits": int(value)}
    return settings | ({"path": Path(method)} if method == "paper" else {"method": method})


def quantize(run: str, output: Path, options: argparse.Namespace) -> dict:
    settings, texts = settings_of(run), [*map(TextSource, filter(None, [options.calibration]))]
    if options.rounding_only:
        settings |= ROUNDING_ONLY | ({"samples": None} if "rtn" in run else {})
    recipe = load_recipe(**settings)
    cpu, wall = time.process_time(), time.perf_counter()
    driver.Run(options.model, recipe, calibration=texts).quantize(output, allow_damage=True)
    return {
        "cpu_seconds": round(time.process_time() - cpu),
        "wall_seconds": round(time.perf_counter() - wall),
        "threads": torch.get_num_threads(),
    }


def saved_model(folder: Path) -> tuple[torch.nn.Module, float]:
    layers = Checkpoint(folder).layers.values()
    weights = sum(layer.out_features * layer.in_features for layer in layers)
    model = load_model(folder, dtype="float32", dequantize=True)
    return model, 8 * sum(layer.nbytes for layer in layers) / weights


def model_quantized_at_load(dense: str, bits: int) -> tuple[torch.nn.Module, float]:
    model, size, weights = load_model(dense, dtype="float32"), 0, 0
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            packed = quantize_uncalibrated(layer.weight, bits, GROUP_SIZE)
            size += sum(tensor.nbytes for tensor in write_layer("rotorquant", packed).values())
            weights += layer.weight.numel()
            layer.weight.data = packed.dequantize()
    return model, 8 * size / weights


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--calibration")
    parser.add_argument("--rounding-only", action="store_true")
    parser.add_argument("--code", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--runs", nargs="*", default=RUNS, metavar="RUN")
    parser.add_argument("--model", default=MODEL, help="a copy of it, if offline")
    options = parser.parse_args()
    options.work.mkdir(exist_ok=True)
    tokenizer = evaluation.load_tokenizer(locate(options.model))
    sources = {"prose": TextSource(options.text), "code": TextSource(options.code)}
    texts = {
        kind: scored_windows(source, tokenizer, 32, 512)
        for kind, source in (standard_texts() | sources).items()
    }
    dense = load_model(options.model, dtype="float32").to(DEVICE)
    if options.calibration:  # for the peers
        calibration = read_windows(TextSource(options.calibration), tokenizer, 34, 512, 0)
        torch.save(calibration[:32].clone(), options.work / "windows.pt")

    for name in options.runs:
        record, output = options.work / f"{name}.json", options.work / name
        if record.exists():
            continue
        figures = {}
        if name.startswith("at_load"):
            model, size = model_quantized_at_load(options.model, int(name.partition("-")[2]))
        else:
            if not output.exists():
                figures = quantize(name, output, options)
            figures["bytes"] = sum(path.stat().st_size for path in output.glob("*.safetensors"))
            model, size = saved_model(output)
        models = [evaluation.logits_of(each) for each in (model.to(DEVICE), dense)]
        figures |= {kind: vars(evaluation.measure(each, *models)) for kind, each in texts.items()}
        record.write_text(json.dumps(figures | {"bits_per_weight": size}))
        print(name, record.read_text(), flush=True)


if __name__ == "__main__":
    main()
