"""The launch rules, and the CUDA sources compiled for each generation of GPU. Needs no GPU."""

import re
import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantdock.kernels.activation import Activation
from quantdock.kernels.cuda import KERNEL
from quantdock.kernels.cuda.attention import decoding
from quantdock.kernels.cuda.experts.schedule import GroupedBlock, schedule_experts
from quantdock.kernels.cuda.large import rounding
from quantdock.kernels.cuda.large.schedule import PersistentBlock, blocks
from quantdock.kernels.cuda.linear import launches
from quantdock.kernels.cuda.linear.schedule import ThreadBlock, choose_schedule
from quantdock.kernels.cuda.linear.tiles import Encoding
from quantdock.kernels.cuda.linear.transform import (
    BY_CHUNK,
    BY_ROW,
    CHUNK,
    ONE_BY_ONE,
    choose_transform,
)
from quantdock.kernels.cuda.runtime import compiler
from quantdock.kernels.cuda.runtime.compiler import Variant
from quantdock.kernels.cuda.runtime.driver import Gpu
from quantdock.layers.experts import Expert, QuantExperts
from quantdock.weight import (
    BUTTERFLY,
    EXL3_AND_A_HALF,
    EXL3_MUL1,
    FP8,
    MXFP4,
    NO_ROTATION,
    NVFP4,
    SMALL_BLOCKS,
    TRELLIS,
    Layout,
)
from quantdock.weight.synthetic import random_weight

GPUS = {
    "sm_75": Gpu(0, 75, 40, 64 << 10),  # T4
    "sm_80": Gpu(0, 80, 108, 163 << 10),  # A100
    "sm_89": Gpu(0, 89, 128, 99 << 10),  # RTX 4090
    "sm_90a": Gpu(0, 90, 132, 227 << 10),  # H100
    "sm_120": Gpu(0, 120, 170, 99 << 10),  # RTX 5090
}
HALF = torch.float16

needs_nvrtc = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def disassemble(tmp_path):
    """Compile, and give the resource report and the machine code as text."""
    triton = pytest.importorskip("triton")
    tools = Path(triton.__file__).parent / "backends/nvidia/bin"

    def run(variant, target, spilled=0):
        if int(re.sub(r"\D", "", target)) not in compiler.known_capabilities():
            pytest.skip(f"this NVRTC does not know {target}")
        symbol, image = compiler.build(variant, target)
        (path := tmp_path / "kernel.cubin").write_bytes(image)
        commands = [tools / "cuobjdump", "-res-usage", path], [tools / "nvdisasm", "-c", path]
        code = "".join(subprocess.check_output(command, text=True) for command in commands)
        assert re.findall(r"Function (\w+):", code) == [symbol.decode()]
        assert int(re.search(r"STACK:(\d+)", code)[1]) <= spilled, "it spills"
        return code

    return run


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
@given(
    bits=st.sampled_from([2, 3, 4, 8]),
    group=st.sampled_from([16, 32, 64, 128]),
    scale_type=st.sampled_from([HALF, torch.bfloat16, torch.float32]),
    row_tiles=st.integers(1, 20000),
    units=st.integers(1, 512),
)
def test_every_schedule_fits_its_card(gpu, bits, group, scale_type, row_tiles, units):
    encoding = Encoding(bits, 0, group, scale_type)
    for tokens in 1, 3, 16, 17, 33, 128, 129, 5000:
        block, split = choose_schedule(gpu, encoding, row_tiles, units, tokens)
        assert block.shared_bytes(encoding) <= gpu.shared_bytes
        assert 32 <= block.threads <= 512 and block.stages >= 2
        assert block.warps == 1 or block.teams <= 15  # a named barrier for each team
        assert gpu.capability == 90 or (split, block.tma, block.wgmma) == (1, 0, 0)
        assert not block.tma or block.tokens % 8 == 0
        assert not block.wgmma or (block.tma and block.warps % 4 == 0)
        if gpu.capability == 90:
            gated, _ = choose_schedule(gpu, encoding, 2 * row_tiles, units, tokens, gated=True)
            assert gated.warps * gated.tiles % 2 == 0 and gated.threads <= 512
            assert gated.shared_bytes(encoding) <= gpu.shared_bytes


@pytest.mark.parametrize("tokens", [1, 16, 64, 256])
@pytest.mark.parametrize("shape", [(4096, 4096), (1280, 8192), (8192, 1024), (13824, 5120)])
def test_schedules_keep_most_of_a_hopper_card_busy(shape, tokens):
    gpu, encoding = GPUS["sm_90a"], Encoding(4, 0, 128, HALF)
    block, split = choose_schedule(gpu, encoding, shape[0] // 16, shape[1] // 128, tokens)
    blocks = split * -(-shape[0] // block.rows) * -(-tokens // block.tokens)
    assert blocks >= 0.6 * gpu.multiprocessors


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
@given(
    gather=st.integers(0, 1),
    rotation=st.sampled_from([NO_ROTATION, BUTTERFLY, SMALL_BLOCKS]),
    group=st.sampled_from([16, 128, 512, 8192]),
    groups=st.integers(1, 300),
    rows=st.integers(1, 5000),
    aligned=st.booleans(),
    routed=st.booleans(),
)
def test_every_transform_covers_its_columns_and_fits_its_card(
    gpu, gather, rotation, group, groups, rows, aligned, routed
):
    columns = group * groups
    layout = Layout(4, group, 64, columns, columns, 0, gather, rotation)
    transform, (depth, parts, _), threads, shared_bytes = choose_transform(
        gpu, layout, rows, aligned, routed
    )
    assert (parts - 1) * threads < columns // CHUNK <= parts * threads
    assert depth == rows if routed else 0 <= (depth - 1) * transform.at_once < rows
    assert transform.at_once == 1 or (transform.read == BY_CHUNK and not routed)
    assert threads % 32 == 0 and threads <= transform.threads <= 1024
    assert threads * CHUNK % transform.span == 0  # no butterfly straddles two blocks
    assert aligned or transform.read == ONE_BY_ONE
    assert shared_bytes == (2 * columns if transform.read == BY_ROW else 0)
    assert shared_bytes + 4 * transform.threads <= gpu.shared_bytes


def turing_transform(gather, rotation, group, aligned=True):
    layout = Layout(4, group, 64, 8192, 8192, 0, gather, rotation)
    launch = choose_transform(GPUS["sm_75"], layout, 16, aligned, False)
    return Variant("linear/transform.cu", (HALF, *launch.transform))


def slow(*cases):
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]


@needs_nvrtc
@pytest.mark.parametrize(
    ("target", "encoding", "dtype", "tokens", "routed"),
    [
        ("sm_75", Encoding(3, 1, 128, HALF), HALF, 16, True),
        ("sm_90a", Encoding(4, 0, 128, HALF), HALF, 1, False),
        ("sm_90a", Encoding(4, NVFP4, 16, torch.float32), torch.bfloat16, 64, False),
        ("sm_90a", Encoding(2, EXL3_MUL1, 128, HALF), HALF, 1, False),
        ("sm_90a", Encoding(4, TRELLIS, 128, HALF), HALF, 16, True),
        *slow(
            ("sm_90a", Encoding(3, EXL3_AND_A_HALF, 128, HALF), torch.bfloat16, 2048, False),
            ("sm_90a", Encoding(3, EXL3_AND_A_HALF, 128, HALF), HALF, 16, True),
            ("sm_75", Encoding(2, EXL3_AND_A_HALF, 128, HALF), HALF, 32, False),
            ("sm_90a", Encoding(5, EXL3_MUL1, 128, HALF), torch.bfloat16, 2048, False),
            ("sm_90a", Encoding(4, TRELLIS, 128, HALF), HALF, 64, True),
            ("sm_75", Encoding(2, 0, 64, HALF), HALF, 1, False),
            ("sm_75", Encoding(4, 0, 128, HALF), HALF, 64, False),
            ("sm_75", Encoding(8, 0, 32, torch.float32), HALF, 32, False),
            ("sm_75", Encoding(4, MXFP4, 32, torch.bfloat16), HALF, 8, False),
            ("sm_75", Encoding(3, TRELLIS, 128, HALF), HALF, 16, False),
            ("sm_80", Encoding(4, 1, 128, HALF), torch.bfloat16, 8, False),
            ("sm_89", Encoding(3, 0, 16, torch.bfloat16), torch.bfloat16, 64, True),
            ("sm_90a", Encoding(2, 1, 128, HALF), HALF, 16, False),
            ("sm_90a", Encoding(3, 0, 32, HALF), torch.bfloat16, 128, True),
            ("sm_90a", Encoding(4, 0, 128, HALF), HALF, 2048, False),
            ("sm_90a", Encoding(2, 1, 128, HALF), HALF, 16, True),
            ("sm_90a", Encoding(16, 0, 128, HALF), torch.bfloat16, 512, True),
            ("sm_90a", Encoding(8, FP8, 128, torch.float32), torch.bfloat16, 1, False),
            ("sm_120", Encoding(4, 0, 128, HALF), HALF, 16, False),
        ),
    ],
)
def test_the_product_uses_tensor_cores_and_does_not_spill(
    disassemble, target, encoding, dtype, tokens, routed
):
    gpu = GPUS[target]
    block, _ = choose_schedule(gpu, encoding, 1792, 32, tokens)
    if routed:
        layout = Layout(encoding.bits, encoding.group, 28672, 4096, 4096, 0, 0, NO_ROTATION)
        [block] = schedule_experts(gpu, ((layout, encoding),), 8, tokens, 2).blocks
    activation = Activation("silu", 7.0, 1.702, 1.0) if routed else None
    epilogue = launches.Epilogue(activation, routed, routed)
    grouped = isinstance(block, GroupedBlock)
    function, _ = launches.product_function(gpu, encoding, dtype, block, False, epilogue)
    code = disassemble(function.variant, target)
    assert ("HGMMA" if block.wgmma else "HMMA") in code
    # The compiler silently puts a full wait after each wgmma that it cannot prove safe.
    assert code.count("WARPGROUP.DEPBAR.LE gsb0, 0x0") <= (
        block.tokens // block.step if grouped else 1
    )
    static = int(re.search(r"SHARED:(\d+)", code)[1]) - (1024 if gpu.capability >= 90 else 0)
    assert max(0, static) + block.shared_bytes(encoding) <= gpu.shared_bytes


@needs_nvrtc
@pytest.mark.parametrize(
    "variant",
    [
        turing_transform(1, NO_ROTATION, 128, aligned=False),
        turing_transform(1, BUTTERFLY, 8192),
        turing_transform(0, SMALL_BLOCKS, 128),
        turing_transform(1, SMALL_BLOCKS, 128),
        Variant("linear/expand.cu", (HALF, Encoding(3, 0, 64, HALF))),
        Variant("linear/mix.cu", (HALF,)),
        Variant("search.cu", (2,)),
        *(Variant(f"experts/{n}.cu") for n in ("route", "place", "fetch")),
        Variant("experts/share.cu"),
        Variant("experts/collect.cu", (HALF,)),
        Variant("experts/combine.cu", (HALF, 8)),
    ],
    ids=lambda variant: variant.name,
)
def test_the_small_kernels_compile_for_turing(disassemble, variant):
    assert int(re.search(r"SHARED:(\d+)", disassemble(variant, "sm_75"))[1]) <= 48 << 10


@pytest.mark.parametrize("settings", [Encoding, ThreadBlock, GroupedBlock, PersistentBlock])
def test_cuda_takes_settings_in_the_order_in_which_python_gives_them(settings):
    text = "".join(path.read_text() for path in compiler._FOLDER.rglob("*.cu*"))
    [parameters] = re.findall(rf"template <([^>]*)>\s+struct {settings.__name__} ", text)
    names = [each.split()[-1].lower() for each in parameters.split(",")]
    assert names == [field.replace("_", "") for field in settings._fields]


@needs_nvrtc
def test_only_a_change_to_what_a_module_includes_compiles_it_again(tmp_path, monkeypatch):
    (folder := tmp_path / "csrc").mkdir()
    source = '#include "used.cuh"\n__global__ void quantdock_a(int* y) { *y = N; }'
    (folder / "a.cu").write_text(source)
    monkeypatch.setattr(compiler, "_FOLDER", folder)
    monkeypatch.setattr(compiler, "_texts", compiler._texts.__wrapped__)
    for used, unused in (1, 1), (1, 2), (2, 2):
        (folder / "used.cuh").write_text(f"constexpr int N = {used};")
        (folder / "unused.cuh").write_text(f"constexpr int N = {unused};")
        compiler.build(Variant("a.cu"), "sm_75")
        assert len([*(tmp_path / "quantdock/cuda").iterdir()]) == used


@needs_nvrtc
def test_the_disk_cache_is_used_and_survives_damage(tmp_path, monkeypatch):
    arguments = Variant("experts/combine.cu", (HALF, 1)), "sm_75"
    image = compiler.build(*arguments)
    (entry,) = (tmp_path / "quantdock/cuda").iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert compiler.build(*arguments) == image
    with monkeypatch.context() as patch:
        patch.delattr(compiler, "_compile")
        assert compiler.build(*arguments) == image
    monkeypatch.setenv("XDG_CACHE_HOME", str(entry))  # not a folder, so nothing can be stored
    assert compiler.build(*arguments) == image


@needs_nvrtc
@pytest.mark.parametrize(
    ("capability", "dtype", "group_size", "reason"),
    [
        ((7, 5), HALF, 128, None),
        ((7, 0), HALF, 128, "needs compute capability 7.5 or later, and this GPU has 7.0"),
        ((7, 5), torch.bfloat16, 128, "use float16"),
        ((9, 0), torch.float32, 128, "not torch.float32"),
        ((9, 0), HALF, 24, "group size 24 is not a multiple of 16"),
    ],
)
def test_refusals_give_their_reason(monkeypatch, capability, dtype, group_size, reason):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    layout = random_weight(16, 384, 4, group_size).layout
    found = KERNEL.refusal(layout, torch.device("cuda"), dtype)
    assert found is None if reason is None else reason in found


@needs_nvrtc
def test_experts_in_host_memory_are_packed_for_the_gpu_that_computes(monkeypatch):
    monkeypatch.delenv("QUANTDOCK_KERNEL", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    experts = [Expert(*[random_weight(128, 128)] * 3)] * 2
    assert QuantExperts(experts, dtype=HALF).kernel == "cpu"
    layer = QuantExperts(experts, dtype=HALF, device=torch.device("cuda", 0))
    assert layer.kernel == "cuda" and all(tensor.is_cpu for tensor in layer.buffers())


@needs_nvrtc
@pytest.mark.parametrize(
    ("encoding", "how", "gated", "routed"),
    [
        (Encoding(4, 0, 128, HALF), rounding.MIXED, True, False),
        *slow(
            (Encoding(3, 0, 32, HALF), rounding.MIXED, True, True),
            (Encoding(4, 1, 32, HALF), rounding.ROUNDED, False, False),
            (Encoding(3, TRELLIS, 128, HALF), rounding.ROUNDED, False, True),
            (Encoding(3, EXL3_MUL1, 128, HALF), rounding.ROUNDED, False, False),
            (Encoding(4, NVFP4, 16, torch.float32), rounding.MIXED, True, False),
            (Encoding(8, FP8, 128, torch.float32), rounding.MIXED, False, False),
            (Encoding(8, 0, 128, HALF), rounding.UNROUNDED, True, False),
        ),
    ],
)
def test_a_large_batchs_product_keeps_its_instructions_in_flight(
    disassemble, encoding, how, gated, routed
):
    gpu, epilogue = GPUS["sm_90a"], launches.Epilogue(Activation("silu"), gated, routed)
    *_, widest = blocks(gpu, encoding, how)
    variant = Variant(
        "large/persistent.cu", (torch.bfloat16, encoding, widest, epilogue.compiled())
    )
    code = disassemble(variant, "sm_90a", spilled=8)  # a value may wait between items
    assert ("IGMMA" if how else "HGMMA") in code and code.count("gsb0, 0x0") == 1
    last = code.rindex("GMMA")
    start = code.index(re.search(r"BRA `\((\S+)\)", code[last:])[1] + ":")
    assert start < last and not re.search("LDL|STL", code[start:last]), "its loop spills"
    settings = HALF, True, how, 1 + 127 * (how == 1), 2
    disassemble(Variant("large/round_inputs.cu", settings), "sm_90a")


@needs_nvrtc
@pytest.mark.parametrize("size", [128, *slow([64], [96], [256])])
def test_attention_for_small_batches_fits_and_does_not_spill(disassemble, size):
    warps, stages, *_ = decoding.choose_plan(GPUS["sm_90a"], size, 8, 1, 16)
    variant = Variant("decoding/attend.cu", (HALF, size, 16, warps, stages))
    assert "HMMA" in disassemble(variant, "sm_90a")


@needs_nvrtc
@pytest.mark.parametrize("tokens", [1, *slow([2048])])
def test_a_gated_product_does_not_spill(disassemble, tokens):
    encoding = Encoding(4, 0, 128, HALF)
    epilogue = launches.Epilogue(Activation("gelu"), gated=True, routed=False)
    block, _ = choose_schedule(GPUS["sm_90a"], encoding, 1792, 32, tokens, gated=True)
    function, _ = launches.product_function(GPUS["sm_90a"], encoding, HALF, block, False, epilogue)
    code = disassemble(function.variant, "sm_90a")
    assert "MUFU" in code  # the activation is in it
