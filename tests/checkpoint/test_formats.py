import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import quantdock
from quantdock import CheckpointWarning, QuantdockError
from quantdock.checkpoint.formats import write_layer
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.weight.packing import pack_bits, unpack_bits
from tests import awq_layouts
from tests.golden_layers import (
    GOLDEN,
    INTACT,
    LAYER,
    NAMES,
    config_of,
    expected_weight,
    golden_folder,
    packed_tensors,
    write_folder,
)
from tests.models import SMOL, round_affine


def decoded(folder, **options):
    return Checkpoint(folder, **options).weight(LAYER).dequantize(torch.float16)


@pytest.mark.parametrize(
    ("bits", "values", "words"),
    [
        (2, [0, 1, 2, 3] * 4, [0xE4E4E4E4]),
        (3, list(range(8)) * 4, [0x88FAC688, 0xC688FAC6, 0xFAC688FA]),
        (4, list(range(8)), [0x76543210]),
        (8, [1, 2, 3, 255], [0xFF030201]),
    ],
)
def test_packing_is_a_little_endian_stream(bits, values, words):
    assert [word & 0xFFFFFFFF for word in pack_bits(torch.tensor(values), bits).tolist()] == words


@given(st.sampled_from([2, 3, 4, 8]), st.integers(1, 4), st.integers(1, 100), st.integers(0, 99))
def test_unpacking_inverts_packing(bits, rows, length, seed):
    values = torch.randint(1 << bits, (rows, length), generator=torch.Generator().manual_seed(seed))
    assert torch.equal(unpack_bits(pack_bits(values, bits), bits)[:, :length], values.byte())


@pytest.mark.filterwarnings("error::quantdock.CheckpointWarning")
@pytest.mark.parametrize("name", INTACT)
def test_golden_layers_decode_bit_for_bit(name, tmp_path):
    assert torch.equal(decoded(golden_folder(tmp_path, name)), expected_weight(name))


@pytest.mark.parametrize("name", sorted({*NAMES} - {*INTACT}))
def test_zero_points_that_the_packer_destroyed_are_read_only_on_request(name, tmp_path):
    folder, convention = golden_folder(tmp_path, name), name.split("_")[1]
    with pytest.raises(QuantdockError, match=f"{LAYER} has lost zero points.*-points {convention}"):
        decoded(folder)
    assert torch.equal(decoded(folder, zero_points=convention), expected_weight(name))


def test_neighbours_may_truly_have_the_highest_zero_point(tmp_path):
    dense = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    dense[:16, 0] = -40
    weight = round_affine(dense, 2, 32)
    folder = write_folder(tmp_path, write_layer("gptq_v2", weight), {"format": "gptq_v2"})
    assert (weight.zeros[:16, 0] == 3).all()
    assert torch.equal(decoded(folder), weight.dequantize(torch.float16))


@pytest.mark.parametrize("version", ["gemv", "gemv_fast"])
def test_the_tests_own_awq_packers_write_autoawqs_numbers(version, tmp_path):
    weight = Checkpoint(golden_folder(tmp_path, f"awq_{version}")).weight(LAYER)
    wanted = packed_tensors(f"awq_{version}")
    for suffix, tensor in awq_layouts.stored(weight, version).items():
        assert torch.equal(tensor, wanted[suffix]), suffix


def test_autoawqs_marlin_variant_is_marlin_under_other_names(tmp_path):
    legacy = packed_tensors("marlin_g128")
    config = {"quant_method": "awq", "version": "Marlin", "w_bit": 4, "q_group_size": 128}
    folder = write_folder(tmp_path, {"qweight": legacy["B"], "scales": legacy["s"]}, config)
    assert torch.equal(decoded(folder), expected_weight("marlin_g128"))


@pytest.mark.parametrize(
    "name",
    [n for n in NAMES if n.startswith(("omniquant", "gptqmodel", "marlin", "awq_gemm", "awq_llm"))],
)
def test_golden_layers_decode_with_no_config_at_all(name, tmp_path):
    assert torch.equal(
        decoded(write_folder(tmp_path, packed_tensors(name), None)), expected_weight(name)
    )


@pytest.mark.parametrize("name", INTACT)
def test_load_linear_multiplies_by_the_golden_weight(name, tmp_path):
    layer = quantdock.load_linear(golden_folder(tmp_path, name), LAYER)
    weight, bias = expected_weight(name).float(), packed_tensors(name).get("bias", torch.zeros(1))
    x = torch.randn(2, 3, weight.shape[1], generator=torch.Generator().manual_seed(0))
    expected = x @ weight.T + bias
    assert (layer(x) - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *(
            (n, "gptq")
            for n in NAMES
            if n.startswith(("gptq_v1", "omniquant_v1")) and "zero0" not in n
        ),
        *((n, "gptq_v2") for n in NAMES if "_v2_" in n and "out_of_range" not in n),
        *((n, "marlin") for n in NAMES if n.startswith("marlin")),
        ("awq_gemm", "awq"),
    ],
)
def test_we_write_the_original_packers_bytes(name, target, tmp_path):
    written = write_layer(target, Checkpoint(golden_folder(tmp_path, name)).weight(LAYER))
    original = packed_tensors(name)
    assert written.keys() == original.keys() - {"bias"}
    for suffix, tensor in written.items():
        assert tensor.dtype == original[suffix].dtype and torch.equal(tensor, original[suffix])


@pytest.mark.parametrize(
    ("name", "convention"),
    [("llama_w3_let_v2", "v2"), ("llama_w4_v1", "v1"), ("opt_w4_let_v2", "v2")],
)
def test_upstream_omniquant_folders_are_recognised(name, convention):
    checkpoint = Checkpoint(GOLDEN / "checkpoints" / name)
    expected = load_file(checkpoint.folder / "expected.safetensors")
    assert checkpoint.zero_points.convention == convention
    assert "detected" in checkpoint.zero_points.evidence
    assert {f"{layer}.weight" for layer in checkpoint.layers} == expected.keys()
    for layer in checkpoint.layers:
        assert torch.equal(
            checkpoint.weight(layer).dequantize(torch.float16), expected[f"{layer}.weight"]
        )
    assert not any("smooth" in tensor for tensor in checkpoint.dense_names)
    assert any(tensor.endswith(".bias") for tensor in checkpoint.dense_names) == name.startswith(
        "opt"
    )


def test_v1_is_assumed_only_for_autogptqs_own_configs(tmp_path):
    name = "gptq_v1_cuda_w4"  # its random codes show no convention
    for config in None, {"bits": 4}, {"quant_method": "omniquant"}:
        with pytest.raises(QuantdockError, match="neither a config nor the tensors show"):
            decoded(write_folder(tmp_path, packed_tensors(name), config))
    for config in {"quant_method": "gptq"}, {"bits": 4, "sym": False}:
        folder = write_folder(tmp_path, packed_tensors(name), config)
        assert torch.equal(decoded(folder), expected_weight(name))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("omniquant_v2_w4", {"checkpoint_format": "gptq"}),
        ("omniquant_v2_w2", {"checkpoint_format": None, "meta": {"quantizer": "gptqmodel:2.0"}}),
        ("omniquant_v1_w4", {"checkpoint_format": "gptq_v2"}),
    ],
)
def test_a_label_that_the_tensors_contradict_is_refused(name, changes, tmp_path):
    folder, true = golden_folder(tmp_path, name, **changes), name.split("_")[1]
    with pytest.raises(QuantdockError, match=f"clearly say {true}.*--zero-points {true}"):
        decoded(folder)
    assert torch.equal(decoded(folder, zero_points=true), expected_weight(name))


@pytest.mark.parametrize("config", [None, {"quant_method": "gptq", "bits": 8}])
@pytest.mark.parametrize("target", ["gptq", "gptq_v2"])
@pytest.mark.filterwarnings("ignore:.*Reading them as v2")
def test_eight_bit_files_of_autogptq_and_of_omniquants_fork_are_told_apart(
    target, config, tmp_path
):
    """On real weights, whose means are worth a good part of so fine a step."""
    source, tensors, weights = Checkpoint(SMOL), {}, {}
    for name in [name for name in source.dense_names if name.endswith("proj.weight")][:42]:
        weights[layer := name[:-7]] = round_affine(source.tensor(name)[:192, :576], 8, 64)
        tensors |= {f"{layer}.{k}": t for k, t in write_layer(target, weights[layer]).items()}
    save_file(tensors, write_folder(tmp_path, {}, config) / "model.safetensors")
    assert torch.equal(Checkpoint(tmp_path).weight(layer).zeros, weights[layer].zeros)


def test_a_bare_gptq_label_records_no_convention(tmp_path):
    folder = golden_folder(tmp_path, "omniquant_v2_w3", checkpoint_format=None)
    with pytest.warns(CheckpointWarning, match="Reading them as v2"):
        assert torch.equal(decoded(folder), expected_weight("omniquant_v2_w3"))


def test_the_user_overrides_the_label(tmp_path, monkeypatch):
    name = "gptq_v2_triton_w4"
    folder = golden_folder(tmp_path, name, checkpoint_format="gptq")
    assert torch.equal(decoded(folder, zero_points="v2"), expected_weight(name))
    monkeypatch.setenv("QUANTDOCK_ZERO_POINTS", "V2")
    assert torch.equal(decoded(folder), expected_weight(name))
    with pytest.raises(QuantdockError, match="'v3' are unknown"):
        decoded(folder, zero_points="v3")


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptqmodels_borrow_dialect_at_every_width(bits, tmp_path):
    zeros = torch.randint(-3, 1 << bits, (4, 64), generator=torch.Generator().manual_seed(bits))
    zeros = zeros.clamp(min=0)
    tensors = packed_tensors(f"gptq_v1_cuda_w{bits}")
    if bits == 3:
        tensors["qzeros"] = pack_bits((zeros - 1) % 8, 3)
    else:
        tensors["qzeros"] = pack_bits(zeros, bits) - pack_bits(torch.ones_like(zeros), bits)
    config = {
        "quant_method": "gptq",
        "bits": bits,
        "meta": {"quantizer": ["optimum:1.23", "gptqmodel:2.0.0"]},
    }
    weight = Checkpoint(write_folder(tmp_path, tensors, config)).weight(LAYER)
    assert torch.equal(weight.zeros, zeros.T.short())


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16])
def test_narrow_pack_words(dtype, tmp_path):
    name = "gptq_v1_cuda_w4"
    tensors = packed_tensors(name)
    tensors["qweight"] = tensors["qweight"].T.contiguous().view(dtype).T
    tensors["qzeros"] = tensors["qzeros"].view(dtype)
    assert torch.equal(
        decoded(write_folder(tmp_path, tensors, config_of(name))), expected_weight(name)
    )


@pytest.mark.parametrize(
    "index", [None, torch.zeros(128, dtype=torch.int32), torch.zeros(0, dtype=torch.int32)]
)
def test_an_absent_or_placeholder_g_idx_means_plain_order(index, tmp_path):
    name = "gptq_v1_cuda_w3"
    tensors = {k: v for k, v in (packed_tensors(name) | {"g_idx": index}).items() if v is not None}
    assert torch.equal(
        decoded(write_folder(tmp_path, tensors, config_of(name))), expected_weight(name)
    )


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "marlin", "group_size": 128},
        {"quant_method": "gptq", "bits": 4, "group_size": 128, "is_marlin_format": True},
        {"quant_method": "gptq", "bits": 4, "group_size": 128, "checkpoint_format": "marlin"},
        {"method": "gptq", "bits": 4, "group_size": 128, "format": "marlin"},
        {
            "quant_method": "awq",
            "bits": 4,
            "group_size": 128,
            "version": "Marlin",
            "zero_point": False,
        },
    ],
)
def test_every_marlin_spelling(config, tmp_path):
    tensors = packed_tensors("marlin_g128")
    if "version" in config:
        tensors = {"qweight": tensors["B"], "scales": tensors["s"]}
    tensors["workspace"] = torch.zeros(32, dtype=torch.int32)
    folder = write_folder(tmp_path, tensors, config)
    assert torch.equal(decoded(folder), expected_weight("marlin_g128"))
    assert Checkpoint(folder).dense_names == []
