import errno
import json
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from quantdock import QuantdockError
from quantdock.checkpoint.formats import TARGETS, quantization_config, write_layer
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.write import writer as output
from quantdock.checkpoint.write.convert import convert
from quantdock.weight.synthetic import random_weight
from tests.golden_layers import (
    GOLDEN,
    LAYER,
    expected_weight,
    golden_folder,
    packed_tensors,
    write_folder,
)
from tests.models import dequantized_model, quantize_folder, save_dense, tiny_model
from tests.plan.gemmas import all_logprobs, overflowing, relative_error

INTEGER_TARGETS = ["gptq", "gptq_v2", "awq", "marlin"]
UPSTREAM = GOLDEN / "checkpoints" / "llama_w3_let_v2"


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }


@pytest.mark.parametrize("kind", ["g128", "channel", "g128_single_group"])
def test_gptq_and_its_marlin_twin_convert_byte_for_byte(kind, cli, tmp_path):
    twins = {"gptq": f"gptq_v1_sym_{kind}", "marlin": f"marlin_{kind}"}
    for source, target in ("gptq", "marlin"), ("marlin", "gptq"):
        folder, out = golden_folder(tmp_path / source, twins[source]), tmp_path / f"to_{target}"
        assert cli("convert", folder, "--to", target, "--output", out, "--verify")[0] == 0
        written = {
            name: t.numpy().tobytes() for name, t in load_file(out / "model.safetensors").items()
        }
        assert written == {
            f"{LAYER}.{k}": t.numpy().tobytes() for k, t in packed_tensors(twins[target]).items()
        }


@given(
    route=st.lists(st.sampled_from(INTEGER_TARGETS), min_size=2, max_size=4),
    bits=st.sampled_from([4, 4, 2, 3, 8]),
    group_size=st.sampled_from([128, -1, 32, 96]),
    inputs=st.sampled_from([128, 256, 160]),
    symmetric=st.booleans(),
    act_order=st.booleans(),
    seed=st.integers(0, 99),
)
def test_every_route_keeps_the_weights_or_is_refused(
    tmp_path_factory, route, bits, group_size, inputs, symmetric, act_order, seed
):
    root = tmp_path_factory.mktemp("route")
    if seed % 2:  # half of the cases fit every format
        bits, group_size, inputs, symmetric, act_order = 4, 128, 256, True, False
    weight = random_weight(
        256, inputs, bits, group_size, act_order=act_order, symmetric=symmetric, seed=seed
    )
    bias = torch.arange(256).half()
    folder = write_folder(
        root / "start",
        write_layer("gptq_v2", weight) | {"bias": bias},
        quantization_config("gptq_v2", bits, group_size),
    )
    for step, target in enumerate(route):
        try:
            convert(Checkpoint(folder), target, root / str(step))
        except QuantdockError:
            assert not seed % 2 and target != "gptq_v2" and not (root / str(step)).exists()
            continue
        folder = root / str(step)
        found = Checkpoint(folder)
        assert torch.equal(found.weight(LAYER).dequantize(), weight.dequantize())
        assert torch.equal(found.tensor(f"{LAYER}.bias"), bias)


@pytest.mark.parametrize("name", ["awq_gemv", "awq_gemv_fast", "gptqmodel_v1_w2_borrow"])
def test_zero_points_of_0_go_to_v2_but_not_to_v1(name, cli, tmp_path):
    folder = golden_folder(tmp_path / "source", name)
    code, _, err = cli("convert", folder, "--to", "gptq", "--output", tmp_path / "v1")
    assert code == 1 and "gptq_v2 holds them" in err
    assert cli("convert", folder, "--to", "gptq_v2", "--output", tmp_path / "v2")[0] == 0
    assert torch.equal(
        Checkpoint(tmp_path / "v2").weight(LAYER).dequantize(torch.float16), expected_weight(name)
    )


def test_every_reason_against_marlin_comes_at_once(cli, tmp_path):
    folder = golden_folder(
        tmp_path / "source", "gptq_v1_cuda_w3_actorder", sym=True, desc_act=False
    )
    code, _, err = cli("convert", folder, "--to", "marlin", "--output", tmp_path / "out")
    assert code == 1 and err.count("\n") == 1
    for reason in (
        "3 bits",
        "group size is 32",
        "not symmetric",
        "activation order",
        "multiple of 256",
    ):
        assert reason in err
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_an_upstream_folder_becomes_dense_fp16(cli, tmp_path):
    assert (
        cli("convert", UPSTREAM, "--to", "dense", "--output", tmp_path / "out", "--verify")[0] == 0
    )
    written, expected = (
        load_file(tmp_path / "out/model.safetensors"),
        load_file(UPSTREAM / "expected.safetensors"),
    )
    assert all(torch.equal(written[name], tensor) for name, tensor in expected.items())
    assert all(name.endswith(".weight") and t.dtype == torch.float16 for name, t in written.items())
    assert sorted(contents(tmp_path / "out")) == [
        ".quantdock-files.json",
        "README.md",
        "config.json",
        "generation_config.json",
        "model.safetensors",
    ]


def test_shards_other_files_and_both_configs(tmp_path):
    per_layer = {"k_proj": None, r"1\.mlp": {"bits": 8, "group_size": -1}}
    dense = save_dense(tiny_model(), tmp_path / "dense")
    source = Checkpoint(quantize_folder(dense, tmp_path / "v1", per_layer=per_layer, lm_head=True))
    convert(source, "gptq_v2", tmp_path / "v2", shard_bytes=100_000, verify=True)
    files, written = contents(tmp_path / "v2"), Checkpoint(tmp_path / "v2")
    assert sum(name.endswith(".safetensors") for name in files) > 2
    assert files["tokenizer.json"] == (dense / "tokenizer.json").read_bytes()
    assert json.loads(files["quantize_config.json"]) == written.config["quantization_config"]
    assert written.spec.layer_settings("model.layers.1.mlp.up_proj") == (8, -1)
    assert written.spec.layer_settings("model.layers.1.self_attn.k_proj") is None
    assert written.spec.layer_settings("lm_head") == (4, 32)
    with pytest.raises(QuantdockError, match="differs from the other layers"):
        convert(source, "awq", tmp_path / "awq")


def test_dense_fp16_never_overflows_silently(tmp_path):
    weight = random_weight(8, 32, symmetric=True)
    weight = replace(weight, scales=weight.scales.float() * 1e7)
    config = {"quant_method": "gptq", "checkpoint_format": "gptq", "bits": 4}
    source = Checkpoint(write_folder(tmp_path / "source", write_layer("gptq", weight), config))
    with pytest.raises(QuantdockError, match=f"{LAYER}.weight overflows"):
        convert(source, "dense", tmp_path / "out")


def test_verify_catches_a_faulty_writer(tmp_path, monkeypatch):
    monkeypatch.setitem(
        TARGETS, "gptq_v2", TARGETS["gptq_v2"]._replace(write=TARGETS["gptq"].write)
    )
    source = Checkpoint(golden_folder(tmp_path / "source", "gptq_v1_cuda_w4"))
    with pytest.raises(QuantdockError, match=f"verification failed: {LAYER}"):
        convert(source, "gptq_v2", tmp_path / "out", verify=True)
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten_unasked(cli, tmp_path):
    source, out = golden_folder(tmp_path / "source", "awq_gemm"), tmp_path / "out"
    convert(Checkpoint(source), "gptq_v2", out)
    theirs = golden_folder(tmp_path / "theirs", "awq_gemv")
    before = contents(tmp_path)
    for target, flags, message in [
        (out, [], "already exists"),
        (source, ["--overwrite"], "holds the source"),
        (tmp_path, ["--overwrite"], "holds the source"),
        (theirs, ["--overwrite"], "no record"),
    ]:
        code, _, err = cli("convert", source, "--to", "dense", "--output", target, *flags)
        assert code == 1 and message in err and contents(tmp_path) == before
    assert cli("convert", source, "--to", "dense", "--output", out, "--overwrite")[0] == 0
    assert Checkpoint(out).spec is None and len(list(tmp_path.iterdir())) == 3


def in_stock_transformers(folder, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    from quantdock.modeling.loader import stock_from_pretrained

    kind = AutoModelForCausalLM._model_mapping[type(AutoConfig.from_pretrained(folder))]
    return stock_from_pretrained(kind, folder, attn_implementation="eager", **options)


@pytest.mark.parametrize(
    ("label", "flags"), [("bfloat16", []), ("float16", []), ("bfloat16", ["--dtype", "float16"])]
)
def test_a_dense_gemma_runs_in_a_dtype_that_holds_it(cli, tmp_path, label, flags):
    dense = save_dense(overflowing("gemma2").to(getattr(torch, label)), tmp_path / "dense")
    packed = quantize_folder(dense, tmp_path / "packed", bits=8)
    assert cli("convert", packed, "--to", "dense", "-o", tmp_path / "out", *flags)[0] == 0
    found = all_logprobs(in_stock_transformers(tmp_path / "out"))
    assert relative_error(found, all_logprobs(dequantized_model(packed))) < 0.05


def test_dense_output_has_the_models_dtype_and_keeps_wider_tensors(cli, tmp_path):
    model = tiny_model().bfloat16()
    model.model.norm.weight.data = torch.full((128,), 1 + 2**-20)
    packed = quantize_folder(save_dense(model, tmp_path / "dense"), tmp_path / "packed")
    assert cli("convert", packed, "--to", "dense", "-o", tmp_path / "out", "--verify")[0] == 0
    written = load_file(tmp_path / "out/model.safetensors")
    assert torch.equal(written.pop("model.norm.weight"), model.model.norm.weight)
    assert {tensor.dtype for tensor in written.values()} == {torch.bfloat16}


MIXTURES = [
    ("llama", {"bits": 4, "sym": True, "per_layer": {"down_proj": {"bits": 8}}}),
    ("llama", {"bits": 3, "per_layer": {"down_proj": {"bits": 4, "group_size": -1}}}),
    ("llama", {"bits": 4, "per_layer": {"mlp": {"group_size": 64}, "o_proj": {"bits": 2}}}),
    ("llama", {"bits": 4, "sym": True, "per_layer": {"down_proj": {"group_size": 64}}}),
    ("mixtral", {"bits": 2, "sym": True, "per_layer": {"w2": {"bits": 4}}}),
]


@pytest.mark.parametrize(("family", "settings"), MIXTURES, ids=str)
def test_stock_transformers_never_misreads_an_export(cli, tmp_path, family, settings):
    from transformers import CompressedTensorsConfig

    dense = save_dense(tiny_model(family, num_hidden_layers=1), tmp_path / "dense")
    packed = quantize_folder(dense, tmp_path / "packed", **settings)
    expected = all_logprobs(dequantized_model(packed))

    def exported(name, *flags):
        flags = "--to", "compressed-tensors", "-o", tmp_path / name, "--verify", *flags
        assert cli("convert", packed, *flags)[0] == 0
        return tmp_path / name

    def error(folder, dequantize=True):
        config = CompressedTensorsConfig(dequantize=dequantize)
        model = in_stock_transformers(folder, quantization_config=config)
        return relative_error(all_logprobs(model), expected)

    assert error(exported("one")) < 2e-3
    mixed = exported("mixed", "--mixed-widths")
    assert {name: each[:2] for name, each in Checkpoint(mixed).layers.items()} == {
        name: each[:2] for name, each in Checkpoint(packed).layers.items()
    }
    for folder, dequantize in (tmp_path / "one", False), (mixed, False), (mixed, True):
        try:
            found = error(folder, dequantize)
        except Exception:  # it may fail in any way, but must not give other numbers
            continue
        assert found < 2e-3


def test_a_symmetric_layer_among_others_gets_its_zero_points(tmp_path):
    weights = {"a": random_weight(32, 64, 3, 32, symmetric=True), "b": random_weight(32, 64, 3, 32)}
    with output.CheckpointWriter(tmp_path / "source") as writer:
        for name, weight in weights.items():
            writer.add_layer(name, "gptq_v2", weight)
        writer.write_config({}, quantization_config("gptq_v2", 3, 32))
    convert(Checkpoint(tmp_path / "source"), "compressed-tensors", tmp_path / "out")
    written = Checkpoint(tmp_path / "out")
    assert len(written.config["quantization_config"]["config_groups"]) == 1
    assert all(
        torch.equal(written.weight(n).dequantize(), w.dequantize()) for n, w in weights.items()
    )


@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (OSError(errno.ENOSPC, "No space left"), QuantdockError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_full_disk_or_ctrl_c_leaves_everything_as_it_was(fault, raised, tmp_path, monkeypatch):
    convert(Checkpoint(UPSTREAM), "dense", out := tmp_path / "out")
    before = contents(tmp_path)

    def fail(tensors, path, metadata):
        path.write_bytes(b"half")
        raise fault

    monkeypatch.setattr(output, "save_file", fail)
    with pytest.raises(raised):
        convert(Checkpoint(UPSTREAM), "gptq_v2", out, overwrite=True)
    assert contents(tmp_path) == before and list(tmp_path.iterdir()) == [out]


def test_a_terminated_process_cleans_up(tmp_path):
    script = (
        "import os, signal, sys; from quantdock import cli;"
        "from quantdock.checkpoint.write.destination import Destination;"
        "Destination.publish = lambda self: os.kill(os.getpid(), signal.SIGTERM);"
        "cli.main(sys.argv[1:])"
    )
    command = [
        sys.executable,
        "-c",
        script,
        "convert",
        UPSTREAM,
        "--to",
        "dense",
        "-o",
        tmp_path / "out",
    ]
    assert subprocess.run(command, check=False).returncode == 128 + signal.SIGTERM
    assert not list(tmp_path.iterdir())
