"""Every tensor is used, known to be harmless, or named."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from quantdock import CheckpointWarning, QuantdockError
from quantdock.checkpoint.read.ownership import holds_packed_layers
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.write.convert import convert
from tests.golden_layers import LAYER, config_of, expected_weight, packed_tensors

NAME, OTHER = "gptq_v1_sym_g128", "model.layers.0.mlp.down_proj"
NORM = {"model.norm.weight": torch.ones(8).half()}
PACKED = {f"{LAYER}.{suffix}": tensor for suffix, tensor in packed_tensors(NAME).items()}
DENSE = {f"{LAYER}.weight": expected_weight(NAME)}

pytestmark = pytest.mark.filterwarnings("error::quantdock.CheckpointWarning")


def sharded(root, *shards, unlisted=(), settings=None):
    """The index gives each tensor to the first shard that holds it."""
    folder, index = root / "model", {}
    folder.mkdir()
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file(shard, folder / file)
        index = {name: file for name in shard if name not in unlisted} | index
    settings = config_of(NAME) if settings is None else settings
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


def assert_becomes(folder, expected):
    convert(Checkpoint(folder), "dense", folder.parent / "dense", verify=True)
    found = load_file(folder.parent / "dense/model.safetensors")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_an_old_dense_weight_that_the_index_omits_is_not_the_layer(tmp_path):
    stale = {name: 3 * weight for name, weight in DENSE.items()}
    folder = sharded(tmp_path, PACKED, NORM | stale, unlisted=stale)
    assert_becomes(folder, DENSE | NORM)
    assert Checkpoint(folder).irregularities == [f"the index overrules {LAYER}.weight"]


def test_nor_are_old_packed_tensors_or_second_copies(tmp_path):
    stale = {name.replace(LAYER, OTHER): tensor for name, tensor in PACKED.items()}
    second = {f"{LAYER}.scales": 2 * PACKED[f"{LAYER}.scales"]}
    dense = {f"{OTHER}.weight": torch.ones(4, 4).half()}
    assert_becomes(sharded(tmp_path, PACKED, dense | stale | second, unlisted=stale), DENSE | dense)


def test_any_other_tensor_that_the_index_omits_is_named(tmp_path):
    folder = sharded(tmp_path, PACKED | NORM, unlisted=NORM)
    with pytest.warns(CheckpointWarning, match=r"index omits model\.norm\.weight"):
        assert_becomes(folder, DENSE | NORM)
        Checkpoint(folder).drop_unplaced(NORM)


def test_two_copies_that_the_index_omits_are_refused(tmp_path):
    with pytest.raises(QuantdockError, match=r"both hold model\.norm\.weight"):
        Checkpoint(sharded(tmp_path, PACKED | NORM, NORM | DENSE, unlisted=NORM))


def fp8(*shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return (50 * values).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("suffix", "shape", "block", "stated"),
    [
        ("weight_scale_inv", (2, 3), (128, 128), None),
        ("weight_scale_inv", (3, 5), (64, 64), [64, 64]),
        ("weight_scale", (192, 1), (1, 320), None),
        ("weight_scale", (192,), (1, 320), [128, 128]),
        ("weight_scale", (), (192, 320), None),
    ],
)
def test_fp8_beside_packed_layers_gets_its_scales(suffix, shape, block, stated, tmp_path):
    codes, scales = fp8(192, 320), torch.rand(shape) / 100
    tensors = {"weight": codes, suffix: scales, "input_scale": torch.ones(1)}
    tensors = {f"{OTHER}.{name}": tensor for name, tensor in tensors.items()}
    settings = config_of(NAME) | {"weight_block_size": stated}
    spread = torch.kron(scales.view(-(-192 // block[0]), -1), torch.ones(block))[:192, :320]
    folder = sharded(tmp_path, PACKED | tensors, settings=settings)
    assert_becomes(folder, DENSE | {f"{OTHER}.weight": (codes.float() * spread).half()})
    assert Checkpoint(folder).irregularities


def test_mimo_v2s_interleaved_fp8_is_never_decoded(tmp_path):
    layer = "model.layers.0.self_attn.qkv_proj"
    tensors = {f"{layer}.weight": fp8(8, 8), f"{layer}.weight_scale_inv": torch.ones(1, 1)}
    folder = sharded(tmp_path, PACKED | tensors)
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "mimo_v2"}
    (folder / "config.json").write_text(json.dumps(config))
    checkpoint = Checkpoint(folder)
    with pytest.raises(QuantdockError, match="qkv_proj: MiMo-V2 interleaves"):
        checkpoint.weight(layer)


@pytest.mark.parametrize("shape", [(8, 8), (2, 8, 8)])
def test_fp8_that_has_lost_its_scales_is_refused(shape, tmp_path):
    with pytest.raises(QuantdockError, match=r"down_proj\.weight is in FP8, but .* is missing"):
        Checkpoint(sharded(tmp_path, PACKED | {f"{OTHER}.weight": fp8(*shape)}))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"weight": fp8(8, 8)}, r"weight \(FP8\)"),
        ({"weight": torch.ones(8, 8).char(), "SCB": torch.ones(8)}, r"weight \(int8\)"),
        ({"weight": torch.ones(8, 8), "weight_scale": torch.ones(8)}, "weight_scale"),
        ({"weight_packed": torch.ones(8, 1).int()}, r"weight_packed \(int32\)"),
        ({"up_blocks": torch.ones(2, 8, 16).byte()}, r"up_blocks \(uint8\)"),
    ],
)
def test_codes_that_no_config_describes_are_refused(tensors, cause, tmp_path):
    folder = sharded(tmp_path, {f"{LAYER}.{name}": t for name, t in tensors.items()}, settings={})
    with pytest.raises(QuantdockError, match=cause):
        Checkpoint(folder)
    assert not holds_packed_layers(folder)  # an engine may know them


def test_a_dense_models_masks_and_tables_are_no_codes(tmp_path):
    tensors = NORM | {
        "h.0.attn.bias": torch.ones(1, 1, 8, 8).tril().byte(),
        "embeddings.position_ids": torch.arange(8)[None],
        "layers.0.mlp.gate.tid2eid": torch.ones(8, 2).int(),
        "d2t": torch.arange(8),
    }
    assert set(Checkpoint(sharded(tmp_path, tensors, settings={})).dense_names) == tensors.keys()


@pytest.mark.parametrize(
    "extra",
    [
        DENSE,
        {f"{LAYER}.weight_scale_inv": torch.ones(2, 2)},
        {f"{LAYER}.input_shift": torch.ones(256)},
        {f"{OTHER}.weight_packed": torch.ones(4, 4).int()},
        {f"{OTHER}.weight": torch.ones(4, 4, dtype=torch.int8)},
        {f"{OTHER}.weight_scale": torch.ones(4), f"{OTHER}.weight": torch.ones(4, 4)},
        {f"{OTHER}.weight_scale_inv": torch.ones(3, 3), f"{OTHER}.weight": fp8(192, 192)},
        {"gptq_bits": torch.tensor([3])},
    ],
    ids=lambda extra: next(iter(extra)).rpartition(".")[2],
)
def test_a_tensor_that_may_change_the_weights_is_refused_by_name(extra, tmp_path):
    layer, _, suffix = next(iter(extra)).rpartition(".")
    with pytest.raises(QuantdockError, match=f"{layer}.*{suffix}"):
        Checkpoint(sharded(tmp_path, PACKED | extra))


def test_known_leftovers_are_dropped_and_a_routers_own_tensors_kept(tmp_path):
    leftovers = {f"{LAYER}.weight": torch.empty(0), f"{LAYER}.wf_unsqueeze_zero": torch.ones(8)}
    own = {f"{LAYER}.e_score_correction_bias": torch.ones(256).half()}
    assert_becomes(sharded(tmp_path, PACKED | leftovers | own), DENSE | own)


@pytest.mark.parametrize("settings", [{}, config_of(NAME)])
def test_tgis_settings_in_tensors(settings, tmp_path):
    stored = {"gptq_bits": [4], "gptq_groupsize": [128], "gptq_sym": [True]}
    stored = {name: torch.tensor(value) for name, value in stored.items()}
    folder = sharded(tmp_path, PACKED | stored, settings=settings)
    assert_becomes(folder, DENSE)
    assert Checkpoint(folder).spec.sym and Checkpoint(folder).irregularities


@pytest.mark.parametrize("in_order", [True, False])
def test_the_tensors_choose_among_overlapping_rules_only_if_those_were_sorted(in_order, tmp_path):
    rules = {"+:.*mlp": {"bits": 8}, "+:.*up_proj": {"bits": 4}, "-:.*down_proj": {}}
    rules = rules if in_order else {"-:.*down_proj": {}} | rules
    dense = {f"{OTHER}.weight": torch.ones(4, 4).half()}
    folder = sharded(tmp_path, PACKED | dense, settings=config_of(NAME) | {"dynamic": rules})
    if in_order:
        assert_becomes(folder, DENSE | dense)
        assert len(Checkpoint(folder).irregularities) == 2
    else:
        with pytest.raises(QuantdockError, match="says 8 bits"):
            Checkpoint(folder)


@pytest.mark.parametrize(("method", "ours"), [(None, False), ("fp8", False), ("gptq", True)])
def test_a_repeated_key_is_an_error_only_in_our_own_models(method, ours, tmp_path):
    folder = sharded(tmp_path, NORM, settings={"quant_method": method} if method else {})
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_text('{"use_cache": true, "use_cache": false,' + text[1:])
    if ours:
        with pytest.raises(QuantdockError, match="states use_cache twice"):
            holds_packed_layers(folder)
    else:
        assert not holds_packed_layers(folder)


def test_a_plain_checkpoint_is_regular(tmp_path):
    assert not Checkpoint(sharded(tmp_path, PACKED, NORM)).irregularities
