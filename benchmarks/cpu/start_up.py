"""How long the command line takes to answer, beside Python's own start-up.

    python -m benchmarks.cpu.start_up

The target is five times Python's start-up or half a second, whichever is longer.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

QUANTDOCK = str(Path(sys.executable).with_name("quantdock"))
COMMANDS = {
    "python -c pass": [sys.executable, "-c", "pass"],
    "--help": [QUANTDOCK, "--help"],
    "quantize --help": [QUANTDOCK, "quantize", "--help"],
    "quantize, a wrong path": [QUANTDOCK, "quantize", "./absent", "-o", "absent-output"],
    "inspect, a wrong path": [QUANTDOCK, "inspect", "./absent"],
}
ROUNDS = 11


def seconds(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rounds = [[seconds(command) for command in COMMANDS.values()] for _ in range(ROUNDS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    target = max(5 * medians[0], 0.5)
    for name, median in zip(COMMANDS, medians, strict=True):
        print(f"{name:<24}{median:6.3f} s{median / target:6.2f} of the target")


if __name__ == "__main__":
    main()
