"""Conversion must scale: ten times the model in about ten times the time, in one shard of memory.

python -m benchmarks.convert
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from quantdock.checkpoint.formats import quantization_config
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.write.convert import convert
from quantdock.checkpoint.write.writer import CheckpointWriter
from quantdock.weight.synthetic import random_weight

WIDTH = 2048
MIB = 1 << 20


def write_model(folder: Path, layers: int) -> None:
    weight = random_weight(WIDTH, WIDTH, symmetric=True)
    with CheckpointWriter(folder) as writer:
        for i in range(layers):
            writer.add_layer(f"model.layers.{i}.proj", "gptq", weight)
        writer.write_config({}, quantization_config("gptq", 4, 128, sym=True))


def peak_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


def measure(folder: Path, target: str, shard_bytes: int) -> tuple[float, int]:
    """Processor seconds, and the growth of peak memory, in a process that has done nothing else."""
    before, start = peak_bytes(), time.process_time()
    convert(Checkpoint(folder), target, folder.with_suffix(f".{target}"), shard_bytes=shard_bytes)
    return time.process_time() - start, peak_bytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=64, help="of the smaller model")
    parser.add_argument("--shard-mib", type=int, default=128)
    parser.add_argument("--to", default="marlin", choices=["marlin", "awq", "gptq_v2", "dense"])
    options = parser.parse_args()
    seconds = []
    with tempfile.TemporaryDirectory() as scratch:
        for layers in options.layers, 10 * options.layers:
            folder = Path(scratch, str(layers))
            write_model(folder, layers)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                took, grew = fresh.submit(
                    measure, folder, options.to, options.shard_mib * MIB
                ).result()
            seconds.append(took)
            shards = grew / MIB / options.shard_mib
            print(
                f"{layers * WIDTH**2 / 1e9:.2f}G weights: {took:.1f} s, peak memory "
                f"+{grew / MIB:.0f} MiB ({shards:.2f} shards)"
            )
    print(f"Ten times the model took {seconds[1] / seconds[0]:.1f} times as long.")


if __name__ == "__main__":
    main()
