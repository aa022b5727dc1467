"""The CPU kernel beside ONNX Runtime and torch, on Llama-3-8B's layer shapes.

    python -m benchmarks.cpu.kernels [--llama-cpp BUILD/bin]

Contenders take turns on the same threads, each cycling through more weights than the cache holds.
A time is the sum over a block's four layers of the median call; an error is the worst of the four.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import Tensor

from benchmarks.peers.ggml import Ggml
from quantdock.bench.cpu_timing import CHECKED_OUTPUTS, Contender, Layer, take_turns
from quantdock.bench.kernels import TOLERANCE, Prepare, dense, torch_int4
from quantdock.kernels.cpu.library import library
from quantdock.layers.linear import QuantLinear
from quantdock.weight import EXL3_3INST, EXL3_MCG, EXL3_MUL1, Weight
from quantdock.weight.packing import pack_bits
from quantdock.weight.rotation import ROTATION_KINDS
from quantdock.weight.sharding import select_outputs
from quantdock.weight.synthetic import random_exl3_weight, random_weight, with_trellis

SHAPES = {"qkv": (6144, 4096), "o": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
GROUP_SIZE = 128
ORT, INT4, DENSE = "ONNX Runtime level 4", "torch int4", "torch fp32"
EXL3 = {
    "4-bit EXL3, mul1": (4, EXL3_MUL1),
    "2.5-bit EXL3, mul1": (2.5, EXL3_MUL1),
    "4-bit EXL3, mcg": (4, EXL3_MCG),
    "4-bit EXL3, 3inst": (4, EXL3_3INST),
}


def onnx_runtime(weight: Weight, threads: int) -> Layer:
    assert weight.zeros is not None
    outputs, inputs = weight.codes.shape
    constants = {
        "codes": pack_bits(weight.codes, 4).view(torch.uint8).view(outputs, -1, GROUP_SIZE // 2),
        "scales": weight.scales.float(),
        "zeros": pack_bits(weight.zeros, 4).view(torch.uint8),
    }
    sizes = {"K": inputs, "N": outputs, "bits": 4, "block_size": GROUP_SIZE}
    node = onnx.helper.make_node(
        "MatMulNBits", ["x", *constants], ["y"], domain="com.microsoft", accuracy_level=4, **sizes
    )
    x, y = (onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in "xy")
    tensors = [onnx.numpy_helper.from_array(t.numpy(), name) for name, t in constants.items()]
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    graph = onnx.helper.make_graph([node], "layer", [x], [y], tensors)
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Each copy has a pool of its own, which would otherwise spin while the next copy runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def ours(weight: Weight, kernel: str, isa: str | None = None) -> Layer:
    layer, usual = QuantLinear([weight], dtype=torch.float32, kernel=kernel), library().isa

    def on_other_instructions(x: Tensor) -> Tensor:
        library().select(isa or usual)
        y = layer(x)
        library().select(usual)
        return y

    return on_other_instructions if isa else layer


def stock(prepare: Prepare, weight: Weight) -> Layer:
    run, tensors = prepare(weight, torch.float32)
    return lambda x: run(x, tensors)


def contenders(shape: tuple[int, int], arguments: argparse.Namespace) -> dict[str, Contender]:
    found = {}

    def enter(name: str, weight: Weight, make: Callable[[], Layer], bits: float) -> None:
        nbytes = int(weight.out_features * weight.columns * bits / 8)
        copies = [make() for _ in range(-(-arguments.megabytes * 2**20 // nbytes))]
        rows = select_outputs(weight, torch.arange(CHECKED_OUTPUTS)).dequantize()
        found[name] = Contender(cycle(copies), nbytes, rows)

    for bits in 4, 3, 2:
        weight = random_weight(*shape, bits, GROUP_SIZE, symmetric=True)
        if bits == 4 and arguments.llama_cpp:
            ggml = Ggml(arguments.llama_cpp, arguments.threads)
            enter(f"llama.cpp Q4_0, {ggml.layout}", weight, partial(ggml.q4_0, weight), 4.5)
        assert weight.zeros is not None
        weight.zeros.sub_(weight.codes[:, ::GROUP_SIZE] % 2)  # near the middle, as real ones are
        stored = bits + 24 / GROUP_SIZE
        enter(f"{bits}-bit", weight, partial(ours, weight, "cpu"), stored)
        if bits == 4:
            enter("4-bit, exact", weight, partial(ours, weight, "cpu-exact"), stored)
            enter(ORT, weight, partial(onnx_runtime, weight, arguments.threads), stored)
            enter(INT4, weight, partial(stock, torch_int4, weight), stored)
            for isa in filter(library().supports, {"avx2", "avx512"} - {library().isa}):
                enter(f"4-bit, {isa}", weight, partial(ours, weight, "cpu", isa), stored)
            enter(DENSE, weight, partial(stock, dense, weight), 32)
        rotated = random_weight(*shape, bits, GROUP_SIZE, rotation=arguments.rotation)
        enter(f"{bits}-bit RotorQuant", rotated, partial(ours, rotated, "cpu"), stored)
        streams = with_trellis(rotated)
        enter(f"{bits}-bit trellis", streams, partial(ours, streams, "cpu"), bits)
    for name, (width, hashing) in EXL3.items():
        trellis = random_exl3_weight(*shape, width, hashing)
        enter(name, trellis, partial(ours, trellis, "cpu"), width)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 256])
    parser.add_argument("--layers", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rotation", choices=ROTATION_KINDS, default="butterfly")
    parser.add_argument("--megabytes", type=int, default=192, help="weights to cycle through")
    parser.add_argument("--llama-cpp", type=Path, help="a folder with its shared libraries")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)

    seconds: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    errors: dict[str, float] = defaultdict(float)
    nbytes: dict[str, int] = defaultdict(int)
    for shape in map(SHAPES.__getitem__, arguments.layers):
        entered = contenders(shape, arguments)
        for name, error in take_turns(entered, shape[1], arguments.tokens).items():
            errors[name] = max(errors[name], error)
        for name, contender in entered.items():
            nbytes[name] += contender.nbytes
            for tokens, samples in contender.seconds.items():
                seconds[name][tokens] += statistics.median(samples)
    report(seconds, errors, nbytes)
    if max(errors.values()) > TOLERANCE:
        raise SystemExit("a contender's results are wrong")


def report(
    seconds: dict[str, dict[int, float]], errors: dict[str, float], nbytes: dict[str, int]
) -> None:
    counts = list(seconds["4-bit"])
    print(f"{library().isa}, {torch.get_num_threads()} threads, ORT {onnxruntime.__version__}")
    print(f"{'ms at tokens':34}", *(f"{n:8}" for n in counts), "    GB/s    error")
    for name, times in seconds.items():
        cells = (f"{times[n] * 1e3:8.2f}" for n in counts)
        rate = nbytes[name] / times[counts[0]] / 1e9
        print(f"{name:34}", *cells, f"{rate:8.1f} {errors[name]:8.1e}")
    print("\nratios of time")
    pairs = [
        (ORT, "4-bit"),
        (INT4, "4-bit"),
        (DENSE, "4-bit"),
        ("4-bit", "3-bit"),
        ("4-bit", "2-bit"),
    ]
    pairs += [(name, "4-bit") for name in seconds if name.startswith(("llama.cpp", *EXL3))]
    pairs += [(f"{bits}-bit RotorQuant", f"{bits}-bit") for bits in (4, 3, 2)]
    pairs += [(f"{bits}-bit trellis", f"{bits}-bit RotorQuant") for bits in (4, 3, 2)]
    for slow, fast in pairs:
        cells = (f"{seconds[slow][n] / seconds[fast][n]:8.2f}" for n in counts)
        print(f"{slow + ' / ' + fast:34}", *cells)


if __name__ == "__main__":
    main()
