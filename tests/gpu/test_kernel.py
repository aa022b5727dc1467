"""The CUDA kernel against float64 products of the dequantized weights."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from quantdock.errors import QuantdockError
from quantdock.kernels.cuda import KERNEL
from quantdock.kernels.cuda.runtime import driver
from quantdock.layers.linear import QuantLinear
from quantdock.weight import FLOAT_NAMES, FP8, MXFP4, NVFP4, floats
from quantdock.weight.rotation import ROTATION_KINDS
from quantdock.weight.sharding import cut_inputs
from quantdock.weight.synthetic import random_float_weight, random_weight

pytestmark = pytest.mark.gpu

TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 8e-3}
ONE_FOR_EACH_PATH = (1, 13, 50, 300)
AROUND_EVERY_SWITCH = (0, 1, 2, 3, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 700)
EACH_WAY_TO_ROTATE = ({"rotation": "butterfly"}, {"rotation": "rotor"})
OLDER_GPUS = {"turing": (75, 40, 64 << 10), "ampere": (86, 84, 99 << 10)}


@pytest.fixture(params=["native", *OLDER_GPUS])
def gpu(request, monkeypatch):
    """Runs an older gpu's code and launch rules on this one, through PTX."""
    gpu = driver.gpu_at(0)
    if request.param in OLDER_GPUS:
        older = driver.Gpu(0, *OLDER_GPUS[request.param])
        if older.capability >= gpu.capability or older.shared_bytes > gpu.shared_bytes:
            pytest.skip(f"this GPU cannot stand in for {request.param}")
        gpu = older
        monkeypatch.setattr(driver, "gpu_at", lambda index: older)
    return gpu


def weight_of(*args, decoding=None, **kwargs):
    if decoding:
        return random_float_weight(*args, decoding, device="cuda", **kwargs)
    return random_weight(*args, device="cuda", **kwargs)


def inputs(tokens, features, dtype=torch.float16):
    generator = torch.Generator("cuda").manual_seed(tokens)
    return torch.randn(tokens, features, generator=generator, device="cuda").to(dtype)


def assert_close(result, expected):
    """Row by row, so that one wrong token cannot hide among many."""
    assert result.shape == expected.shape
    errors = (result - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    assert (errors < TOLERANCE[result.dtype]).all(), (result.shape, errors.max())


def check(weight, token_counts=ONE_FOR_EACH_PATH, dtype=torch.float16, biased=False, edit=None):
    packed, dense = KERNEL.pack(weight, dtype), weight.dequantize().double()
    bias = inputs(1, weight.out_features, dtype)[0] if biased else None
    for tokens in token_counts:
        x = inputs(tokens, weight.in_features, dtype)
        x = edit(x) if edit else x
        # Leave NaNs in the block that the result is about to get.
        x.new_full((tokens, weight.out_features), torch.nan)
        result = KERNEL.multiply(x, packed, weight.layout, bias)
        assert_close(result, x.double() @ dense.T + (bias if biased else 0))
        assert torch.equal(result, KERNEL.multiply(x, packed, weight.layout, bias))


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_every_width_and_zero_point(gpu, bits, dtype):
    if dtype == torch.bfloat16 and gpu.capability < 80:
        with pytest.raises(QuantdockError, match="use float16"):
            check(weight_of(64, 128, bits), dtype=dtype)
        return
    weight = weight_of(272, 1024, bits)
    weight.zeros[::3, ::2], weight.zeros[1::3, ::2] = 0, 1 << bits
    check(weight, dtype=dtype)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("decoding", FLOAT_NAMES, ids=FLOAT_NAMES.values())
def test_floats_on_a_ragged_shape(gpu, decoding, dtype):
    if dtype == torch.bfloat16 and gpu.capability < 80:
        pytest.skip("needs bfloat16")
    weight = weight_of(333, 1120, decoding=decoding, group_size=128)
    check(weight, dtype=dtype, biased=True)
    check(cut_inputs(weight, 8, 600), (1,), dtype)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("decoding", FLOAT_NAMES, ids=FLOAT_NAMES.values())
def test_every_float_code_under_small_large_and_zero_scales(decoding, dtype):
    weight = weight_of(128, 256, decoding=decoding)
    steps = torch.arange(weight.scales.numel(), device="cuda").view_as(weight.scales)
    if decoding == FP8:
        weight.scales.copy_(2.0 ** -(steps % 16))
    elif decoding == NVFP4:
        weight.divisors.fill_(4)
        weight.scales.copy_(floats.nvfp4_scales((steps % 127).byte(), weight.divisors))
    elif decoding == MXFP4:
        weight.scales.copy_(floats.mxfp4_scales((steps * 3 % 22 + 115).byte()))
    packed, identity = KERNEL.pack(weight, dtype), torch.eye(256, dtype=dtype, device="cuda")
    for tokens in 16, 256:
        rows = [KERNEL.multiply(x, packed, weight.layout, None) for x in identity.split(tokens)]
        torch.testing.assert_close(torch.cat(rows).T, weight.dequantize(dtype), rtol=0, atol=1e-6)


def test_both_sides_of_every_switch_on_a_ragged_shape(gpu):
    check(weight_of(333, 2120, 3), AROUND_EVERY_SWITCH, biased=True)


@pytest.mark.parametrize(
    ("outputs", "columns"), [(17, 7), (50, 100), (576, 576), (20000, 256), (64, 14336)]
)
def test_odd_shapes(gpu, outputs, columns):
    check(weight_of(outputs, columns), biased=True)


@pytest.mark.parametrize("group_size", [16, 32, 64, 96, 256, -1])
def test_group_sizes_with_a_short_last_group(group_size):
    check(weight_of(100, 1000, 3, group_size))


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("scale_type", [torch.bfloat16, torch.float32])
def test_wide_scales(scale_type, dtype):
    weight = weight_of(96, 512)
    check(replace(weight, scales=(weight.scales.float() * 1.001).to(scale_type)), dtype=dtype)


def test_act_order_and_its_padded_shards(gpu):
    weight = weight_of(200, 896, act_order=True)
    check(weight)
    check(cut_inputs(weight, 448, 896))


@pytest.mark.parametrize("columns", [1001, 40960, 131072])
def test_act_order_and_rows_that_are_ragged_or_outgrow_shared_memory(gpu, columns):
    check(weight_of(24, columns, act_order=True), (1, 50))


@pytest.mark.parametrize("rotation", [None, "butterfly", "rotor"])
def test_more_rows_than_the_transform_has_blocks(gpu, rotation):
    weight = weight_of(24, 896, act_order=rotation is None, rotation=rotation)
    check(weight, (20011,))
    check(cut_inputs(weight, 448, 896), (20011,))


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("bits", [2, 3, 4])
def test_codebooks(bits, dtype):
    check(weight_of(200, 1152, bits, rotation="butterfly"), dtype=dtype)


@pytest.mark.parametrize("kind", ROTATION_KINDS)
def test_rotations_with_and_without_a_gather(gpu, kind):
    weight = weight_of(72, 896, rotation=kind)
    check(weight, biased=True)
    check(cut_inputs(weight, 448, 896))


@pytest.mark.parametrize("group_size", [16, 32, 128])
@pytest.mark.parametrize("kind", ["rotor", "quaternion", "planar"])
def test_small_blocks_around_every_switch(kind, group_size):
    """Rotors straddle a thread's columns, and leave one or two over at the end of a group."""
    weight = weight_of(24, 9 * group_size, 4, group_size, rotation=kind)
    check(weight, (1, 2, 3, 4, 16, 17, 18, 19, 20))
    check(weight, (5,), torch.bfloat16)


@pytest.mark.parametrize("group_size", [32, 512, 2048])
def test_butterfly_sizes(group_size):
    weight = weight_of(64, 3 * group_size, 4, group_size, rotation="butterfly")
    check(weight, (1, 40))
    check(cut_inputs(weight, group_size // 2, 2 * group_size), (1, 40))


@pytest.mark.parametrize("rotation", [None, "butterfly", "planar"])
def test_outliers_neither_overflow_nor_drown_the_rest(gpu, rotation):
    weight = weight_of(128, 1024, rotation=rotation)
    if rotation:
        weight.rotation.input_scales.mul_(40)
        weight.scales.div_(40)
    else:  # the outliers meet weights of exactly zero, so any residue of them shows
        weight.codes[:, ::128] = weight.zeros.byte()

    def add_outliers(x):
        x[:, ::128] = 60000
        return x

    check(weight, edit=add_outliers)


@pytest.mark.parametrize(
    ("columns", "kind"), [(200, {}), (200, {"act_order": True}), (256, {"rotation": "rotor"})]
)
def test_a_bad_token_spoils_no_other(gpu, columns, kind):
    weight = weight_of(64, columns, **kind)
    packed = KERNEL.pack(weight, torch.float16)
    for tokens in 2, 13, 50:
        x = inputs(tokens, columns)
        clean = KERNEL.multiply(x, packed, weight.layout, None)
        x[-1] = torch.nan
        assert torch.equal(KERNEL.multiply(x, packed, weight.layout, None)[:-1], clean[:-1])


@pytest.mark.parametrize("kind", [{}, {"act_order": True}, *EACH_WAY_TO_ROTATE])
def test_inputs_at_an_odd_address(kind):
    weight = weight_of(64, 256, **kind)
    check(weight, edit=lambda x: torch.cat([x[0, :1], x.flatten()])[1:].view_as(x))


def test_a_chain_of_layers_in_a_graph_sees_each_result():
    """Overlapping launches must still wait for their inputs."""
    kinds = [{}, {"act_order": True}, *EACH_WAY_TO_ROTATE, {}]
    layers = [QuantLinear([weight_of(2048, 2048, **kind)], dtype=torch.float16) for kind in kinds]
    chain = torch.nn.Sequential(*layers * 2)
    for tokens in ONE_FOR_EACH_PATH:
        x, graph = inputs(tokens, 2048), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = chain(x)
        for _ in range(3):
            expected = x.normal_()
            for layer in chain:
                expected = layer(expected)
                torch.cuda.synchronize()
            graph.replay()
            assert torch.equal(result, expected)


def test_torch_compile():
    layer, x = QuantLinear([weight_of(128, 256)], dtype=torch.float16), inputs(5, 256)
    assert layer.kernel == "cuda"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(x), layer(x))


def test_threads_share_a_layer_on_their_own_streams():
    layer = QuantLinear([weight_of(512, 8192)], dtype=torch.float16)
    batches = [inputs(tokens, 8192) for tokens in ONE_FOR_EACH_PATH]
    expected = [layer(x) for x in batches]
    torch.cuda.synchronize()

    def agrees(x, y):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(result, y) for result in [layer(x) for _ in range(50)])

    with ThreadPoolExecutor(len(batches)) as pool:
        assert all(pool.map(agrees, batches, expected))


@pytest.mark.parametrize("tokens", [1, 13, 30, 50])
def test_rows_that_end_in_every_slot_of_the_ring(gpu, tokens):
    for units in range(1, 140, 3):
        check(weight_of(40, 128 * units, 2), (tokens,))


def test_wrong_arguments_are_refused_before_a_launch():
    weight = weight_of(64, 256)
    packed, layout, x = KERNEL.pack(weight, torch.float16), weight.layout, inputs(4, 256)
    calls = {
        "inputs as": (x[:, :128].contiguous(), packed, layout, None),
        "on cpu": (x.cpu(), packed, layout, None),
        "float32": (x.float(), packed, layout, None),
        "codes as": (x, packed, layout._replace(out_features=128), None),
        "gather as": (x, packed, layout._replace(has_gather=1), None),
        "bias as": (x, packed, layout, x[0]),
    }
    for message, arguments in calls.items():
        with pytest.raises(QuantdockError, match=message):
            KERNEL.multiply(*arguments)
    with pytest.raises(QuantdockError, match="experts as"):
        KERNEL.multiply_routed(x, x.new_zeros(3, 2).int(), [t[None] for t in packed], layout)


def experts_of(count, **kind):
    weights = [weight_of(200, 384, seed=seed, **kind) for seed in range(count)]
    packed = [KERNEL.pack(weight, torch.float16) for weight in weights]
    stacked = [torch.stack(parts) for parts in zip(*packed, strict=True)]
    dense = [weight.dequantize().double() for weight in weights]
    return stacked, weights[0].layout, torch.stack([*dense, torch.zeros_like(dense[0])])


def routed_reference(x, experts, dense):
    products = torch.einsum("mk,enk->men", x.double(), dense)
    return products[torch.arange(len(x), device="cuda")[:, None], experts]


@pytest.mark.parametrize("kind", [{}, {"bits": 3, "act_order": True}, *EACH_WAY_TO_ROTATE])
def test_routed_experts(gpu, kind):
    stacked, layout, dense = experts_of(5, **kind)
    for tokens in 0, 1, 16, 70, 600:
        x = inputs(tokens, 384)
        experts = torch.randint(
            -1, 6, (tokens, 2), dtype=torch.int32, device="cuda"
        )  # two are absent
        result = KERNEL.multiply_routed(x, experts, stacked, layout)
        assert_close(result, routed_reference(x, experts, dense))
        assert torch.equal(result, KERNEL.multiply_routed(x, experts, stacked, layout))


def test_a_captured_graph_follows_new_routing():
    stacked, layout, dense = experts_of(64)
    x, experts = inputs(40, 384), torch.zeros(40, 4, dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = KERNEL.multiply_routed(x, experts, stacked, layout)
    for choices in 1, 3, 64:
        experts.random_(choices)
        graph.replay()
        assert_close(result, routed_reference(x, experts, dense))
