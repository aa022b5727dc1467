import contextlib
import itertools
import json
import pickle
import re
import warnings
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantdock import CheckpointWarning, QuantdockError
from quantdock.checkpoint.config.reading import parse_spec, read_spec
from quantdock.checkpoint.config.rules import Rule
from quantdock.checkpoint.config.scheme import Scheme
from quantdock.checkpoint.store import files
from quantdock.errors import MisreadFormat, UnsupportedFormat

PLAIN = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False, "desc_act": True}
EXPECTED = parse_spec(PLAIN)
UP = "model.layers.0.mlp.up_proj"


def stated(spec, layer):
    return [scheme[:2] for scheme in spec.stated_schemes(layer)]


def folder_with(path, **configs):
    for name, config in configs.items():
        (path / f"{name}.json").write_text(json.dumps(config))
    return path


@pytest.mark.parametrize(
    "config",
    [
        PLAIN,
        {
            "Quant_Method": " GPTQ ",
            "BITS": "4",
            "group_size": 128.0,
            "sym": "False",
            "desc_act": "TRUE",
        },
        {"method": "gptq", "wbits": "4.0", "groupsize": " 128", "zero_point": True, "act_order": 1},
        PLAIN | {"dynamic": None, "lm_head": None, "checkpoint_format": "", "damp_percent": "?"},
    ],
)
def test_spellings_mean_the_same(config):
    spec = pickle.loads(pickle.dumps(parse_spec(config)))
    assert (spec.format, spec.sym, spec.scheme_of(UP)) == (
        "gptq",
        False,
        Scheme(4, 128, act_order=True),
    )


@pytest.mark.parametrize(
    ("config", "layout"),
    [
        ({"quant_method": "awq", "bits": 4}, "awq_gemm"),
        ({"quant_method": "awq-ipex", "version": "GEMM"}, "awq_gemm"),
        ({"w_bit": 4, "q_group_size": 128, "zero_point": True, "version": "GEMV"}, "awq_gemv"),
        ({"quant_method": "awq", "format": "gemv_fast"}, "awq_gemv_fast"),
        ({"quant_method": "awq", "version": "gemm", "backend": "llm-awq"}, "awq_gemv_fast"),
        ({"quant_method": "omniquant"}, "gptq"),
        ({"bits": 4, "group_size": 128}, "gptq"),
    ],
)
def test_layouts(config, layout):
    assert parse_spec(config).format == layout


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "hqq", "bits": "many", "dynamic": True},
        {"load_in_4bit": True},
        {"quant_method": "gptq", "checkpoint_format": "marlin_24"},
        {"quant_method": "gptq", "bits": 5},
    ],
)
def test_other_peoples_formats_are_told_from_bad_configs(config):
    with pytest.raises(UnsupportedFormat):
        parse_spec(config)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bits": 4.5}, "bits is 4.5"),
        ({"bits": True}, "bits is True"),
        ({"group_size": 0}, "group_size is 0"),
        ({"sym": "maybe"}, "sym is 'maybe'"),
        ({"w_bit": 3}, "bits is 4, but .* w_bit is 3"),
        ({"dynamic": {"+:(": {}}}, "pattern '.' is invalid"),
        ({"dynamic": {"((a{999}){999}){999}": {}}}, "repeat counts"),
        ({"dynamic": {".*": 4}}, "expected an object"),
        ({"quant_method": "rotorquant", "version": 3}, "version 3 is newer.*upgrade"),
        ({"quant_method": "rotorquant"}, "quantdock did not write it"),
    ],
)
def test_bad_values_are_named(changes, message):
    with pytest.raises(QuantdockError, match=message):
        parse_spec(PLAIN | changes)


def test_the_first_dynamic_pattern_wins_and_is_anchored_at_the_start():
    dynamic = {
        r"-:.*\.1\.": {},
        r"+:.*up_proj": {"bits": 8},
        "mlp": {"bits": 2},
        ".*mlp": {"group_size": "32"},
    }
    settings = parse_spec(PLAIN | {"dynamic": dynamic}).layer_settings
    assert settings("model.layers.1.mlp.up_proj") is None
    assert settings(UP) == (8, 128)
    assert settings("model.layers.0.mlp.down_proj") == (4, 32)
    assert settings("lm_head") is settings("model.embed_tokens") is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rotation": "hadamard"}, "rotation 'hadamard'"),
        ({"rotation": "random", "bits": 5, "format": "bitblas"}, "rotation 'random'"),
        ({"dynamic": {".*down_proj": {"rotation": "hadamard"}}}, "rotation 'hadamard'"),
        ({"adapter": {"name": "lora", "path": "eora", "rank": 8}}, "adapter"),
        ({"dynamic": {".*": {"checkpoint_format": "gptq_v2"}}}, "their own layout"),
        ({"online_hadamard": True}, "online_hadamard names a transform"),
        ({"checkpoint_format": "gptq_v3"}, "layout 'gptq_v3'"),
    ],
)
def test_what_engines_would_misread_is_not_left_to_them(changes, message):
    with pytest.raises(MisreadFormat, match=message) as refusal:
        parse_spec(PLAIN | changes)
    assert not isinstance(refusal.value, UnsupportedFormat)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"Input_Shift": 2}, "'input_shift'"),
        ({"unknown": 2}, "'unknown'"),
        ({"dynamic": {".*": {"bits": 8, "gain": 2}}}, "'gain'"),
        ({"activation": "fp8"}, "activation asks for quantized inputs"),
    ],
)
def test_a_setting_that_is_not_applied_is_named(changes, name, tmp_path):
    folder_with(tmp_path, config={"quantization_config": PLAIN}, quantize_config=PLAIN | changes)
    with pytest.warns(CheckpointWarning, match=name):
        assert read_spec(tmp_path).bits == 4


def test_what_the_real_writers_save_raises_no_warning():
    from transformers import AwqConfig, GPTQConfig

    by_gptqmodel = Path(__file__).parents[1] / "vllm_plugin/gptqmodel/w3"
    with warnings.catch_warnings():
        warnings.simplefilter("error", CheckpointWarning)
        assert read_spec(by_gptqmodel).bits == 3
        assert parse_spec(GPTQConfig(3, dataset="c4", pad_token_id=1).to_dict()).bits == 3
        assert parse_spec(AwqConfig().to_dict()).format == "awq_gemm"


def test_a_side_file_restores_the_order_that_transformers_sorted(tmp_path):
    ordered = PLAIN | {"dynamic": {"+:.*up_proj": {"bits": 8}, "+:.*mlp": {"bits": 2}}}
    as_saved = json.loads(json.dumps(ordered, sort_keys=True))
    folder_with(tmp_path, config={"quantization_config": as_saved})
    assert stated(read_spec(tmp_path), UP) == [(2, 128), (8, 128)]
    folder_with(tmp_path, quantize_config=ordered)
    assert stated(read_spec(tmp_path), UP) == [(8, 128)]


PIECES = [
    *"ab1._|^$*+?",
    r"\.",
    r"\d",
    ".*",
    "[ab]",
    "[^a]",
    "(a|b1)",
    "(?:a)",
    "{2}",
    "{,1}",
    "(?=a)",
]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=5).map("".join), max_size=40))
def test_the_index_finds_what_trying_every_pattern_finds(patterns):
    dynamic = {}
    for size, pattern in enumerate(patterns, 1):
        with contextlib.suppress(re.error):
            dynamic[re.compile(pattern).pattern] = {"group_size": size}
    spec = parse_spec(PLAIN | {"dynamic": dict(sorted(dynamic.items()))})
    for name in map("".join, itertools.product(["", *"ab1."], repeat=3)):
        sizes = [dynamic[key]["group_size"] for key in sorted(dynamic) if re.match(key, name)]
        assert stated(spec, name) == [(4, size) for size in sizes or [128]]


@pytest.mark.parametrize(
    "key",
    [
        r"+:model\.layers\.{}\.mlp\.experts\.{}\.up_proj$",
        r"model.layers.{}.mlp.experts.{}.up_proj",
        r"+:.*\.{}\.mlp\.experts\.{}\.(gate|up)_proj",
    ],
)
def test_each_layer_is_tried_on_few_of_many_rules(key, monkeypatch):
    experts = list(itertools.product(range(10), range(60)))
    dynamic = {key.format(*each): {"group_size": i} for i, each in enumerate(experts, 1)}
    spec, tried, matches = parse_spec(PLAIN | {"dynamic": dynamic}), [], Rule.matches
    monkeypatch.setattr(Rule, "matches", lambda *given: tried.append(1) or matches(*given))
    for i, (block, expert) in enumerate(experts, 1):
        assert spec.layer_settings(f"model.layers.{block}.mlp.experts.{expert}.up_proj") == (4, i)
    assert len(tried) <= 4 * len(experts)  # with those for heads and embeddings


def test_whole_names_do_not_count_as_patterns(monkeypatch):
    monkeypatch.setattr("quantdock.checkpoint.config.rules.MAX_PATTERNS", 2)
    spec = parse_spec(PLAIN | {"dynamic": {rf"-:a\.{i}$": {} for i in range(3)}})
    assert spec.scheme_of("a.2") is None
    with pytest.raises(QuantdockError, match="3 patterns, above the limit of 2"):
        parse_spec(PLAIN | {"dynamic": {rf"-:.*\.{i}$": {} for i in range(3)}})


def test_module_lists():
    skipping = parse_spec({"quant_method": "awq", "modules_to_not_convert": ["gate"]})
    assert skipping.layer_settings("model.layers.0.block_sparse_moe.gate") is None
    assert skipping.layer_settings("model.layers.0.mlp.gate_proj") == (4, 128)
    listing = parse_spec(
        PLAIN | {"modules_in_block_to_quantize": [["mlp.up_proj"]], "lm_head": True}
    )
    assert listing.layer_settings(UP) == listing.layer_settings("lm_head") == (4, 128)
    assert listing.layer_settings("model.layers.0.mlp.down_proj") is None


def test_a_runaway_pattern_is_stopped(monkeypatch):
    monkeypatch.setattr("quantdock.checkpoint.config.rules.PATTERN_SECONDS", 0.05)
    spec = parse_spec(PLAIN | {"dynamic": {r"(.|..|...)*(.|..)*\1\2!": {}}})
    with pytest.raises(QuantdockError, match="took over"):
        spec.layer_settings("x" * 200 + "y!")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_line_endings(encoding, tmp_path):
    text = json.dumps(PLAIN, indent=2).replace("\n", "\r\n")
    (tmp_path / "quantize_config.json").write_bytes(text.encode(encoding))
    assert read_spec(tmp_path) == EXPECTED


def test_files_complete_each_other(tmp_path):
    nested = {
        "text_config": {"quantization_config": {"quant_method": "gptq", "bits": 4}},
        "quantization_config": None,
    }
    side = {"bits": "4", "group_size": 128, "sym": False, "desc_act": True}
    assert read_spec(folder_with(tmp_path, config=nested, quantize_config=side)) == EXPECTED


@pytest.mark.parametrize(
    "changes",
    [{"bits": 3}, {"group_size": 64}, {"checkpoint_format": "gptq_v2"}, {"quant_method": "awq"}],
)
def test_a_disagreement_names_both_files(changes, tmp_path):
    config = PLAIN | {"checkpoint_format": "gptq"}
    folder_with(tmp_path, config={"quantization_config": config}, quantize_config=config | changes)
    with pytest.raises(
        QuantdockError, match=r"/config\.json says .* but .*/quantize_config\.json says"
    ):
        read_spec(tmp_path)


def test_files_must_agree_on_awqs_layout_too(tmp_path):
    config = {"quant_method": "awq", "version": "gemm"}
    folder_with(tmp_path, config={"quantization_config": config}, quant_config={"version": "gemv"})
    with pytest.raises(QuantdockError, match=r"version is 'gemm', but .* version is 'gemv'"):
        read_spec(tmp_path)


def test_act_order_counts_if_any_file_states_it(tmp_path):
    config = PLAIN | {"desc_act": False}
    folder_with(tmp_path, config={"quantization_config": config}, quantize_config=PLAIN)
    assert read_spec(tmp_path).scheme_of(UP).act_order


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"bits": 4,}', "not valid JSON"),
        ("[4]", "must hold a JSON object"),
        ('{"bits": 4, "bits": 3}', "states bits twice"),
        ('{"a":' * 40 + "1" + "}" * 40, "nested deeper"),
        ("[" * 5000, "nested deeper"),
        (" " * 10_000 + "{}", "larger than"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value[:12],
)
def test_unreadable_files(text, message, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_JSON_BYTES", 8000)
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(QuantdockError, match=rf"config\.json.*{message}"):
        read_spec(tmp_path)


KEYS = [
    "quant_method",
    "method",
    "bits",
    "w_bit",
    "group_size",
    "sym",
    "zero_point",
    "desc_act",
    "format",
    "checkpoint_format",
    "version",
    "backend",
    "dynamic",
    "meta",
    "quantizer",
    "lm_head",
    "rotation",
    "model_id",
    "modules_to_not_convert",
    "modules_in_block_to_quantize",
    "is_marlin_format",
]
WORDS = ["gptq", "awq", "marlin", "rotorquant", "gptq_v2", "gemv", "butterfly", "-:.*", "+:.*", "4"]
names = st.sampled_from(KEYS + WORDS) | st.text(max_size=6)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.sampled_from([-1, 1, 2, 3, 4, 128])
    | st.integers()
    | st.floats()
    | names,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.filterwarnings("ignore::quantdock.CheckpointWarning")
@given(st.sampled_from([{}, PLAIN]), st.dictionaries(st.sampled_from(KEYS), values, max_size=4))
def test_any_json_gives_a_usable_spec_or_one_clear_line(base, changes):
    try:
        settings = parse_spec(base | changes).layer_settings(UP)
    except QuantdockError as error:
        assert str(error).startswith("quantization_config") and "\n" not in str(error)
    else:
        assert settings is None or (
            settings[0] in (2, 3, 4, 8) and (settings[1] > 0 or settings[1] == -1)
        )


_FP8 = {"num_bits": 8, "type": "float"}


@pytest.mark.parametrize(
    "config",
    [
        {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "config_groups": {
                "rounded": {"targets": ["a"], "weights": _FP8, "input_activations": _FP8},
                "not": {"targets": ["b"], "weights": _FP8, "output_activations": _FP8},
            },
        },
        {"quant_method": "auto-round", "bits": 4, "extra_config": {"a": {"act_bits": 8}}},
        {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {"a": {"quant_algo": "NVFP4"}, "b": {"quant_algo": "W4A16_NVFP4"}},
        },
    ],
)
def test_only_the_layers_that_ask_for_it_round_their_inputs(config):
    spec = parse_spec(config)
    assert [spec.rounds_inputs(layer) for layer in "abc"] == [True, False, False]
