"""A damaged checkpoint of each format, through every command and loader.

Each gives the numbers of the intact one, or refuses. No reader could tell zeros that cover whole
rows, or that lie inside one row or vector, from pruning: those must load.
"""

import random
import shutil

import pytest
import torch
from hypothesis import settings
from safetensors.torch import load_file

import quantdock
import rotorquant_weights
from quantdock import QuantdockError
from quantdock.checkpoint.read.ownership import holds_packed_layers
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.read.stream import Assembler, PackedLayer
from quantdock.errors import DamagedFile
from tests import awq_layouts
from tests.checkpoint.damages import NAMED_DAMAGE, edit, zero_bytes
from tests.models import dequantized_model, prompt_logprobs, quantize_folder, save_dense, tiny_model
from tests.published.folders import FOLDERS, with_tokenizer
from tgi_layers.loading.tensors import TensorSource

pytestmark = pytest.mark.filterwarnings("ignore:.*the config asks for")

TOKENS = list(range(3, 20))
WRITTEN = {
    "gptq": {"bits": 3, "act_order": True},
    "awq": {"target": "awq"},
    "marlin": {"target": "marlin", "group_size": 128},
    "rotorquant": {"target": "rotorquant"},
    "trellis": {"target": "rotorquant", "group_size": 128, "trellis": True},
}
PUBLISHED = {name: FOLDERS[name] for name in ("ct-w4-asymmetric", "ct-w8a8", "ct-nvfp4")}
PUBLISHED |= {name: FOLDERS[name] for name in ("ct-mxfp4", "fp8-block", "ar-w4-gptq")}
PUBLISHED["exl3"] = FOLDERS["ct-w4"].parents[1] / "exl3/w3"
FORMATS = ["dense", "awq_gemv", *WRITTEN, *PUBLISHED]
SEEDS = [
    0,
    *(pytest.param(s, marks=pytest.mark.slow) for s in range(1, settings().max_examples // 8)),
]
SAME_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    root = tmp_path_factory.mktemp("intact")
    shape = {"hidden_size": 256, "num_key_value_heads": 4, "num_hidden_layers": 1}
    folders = {"dense": save_dense(tiny_model(**shape), root / "one-block")}
    folders["awq_gemv"] = awq_layouts.model_and_twin(root, "gemv")[0]
    for name, options in WRITTEN.items():
        folders[name] = quantize_folder(folders["dense"], root / f"{name}-whole", **options)
    return folders | {name: with_tokenizer(each, root / name) for name, each in PUBLISHED.items()}


def doors(cli, scratch):
    """Each takes a folder and gives numbers by name. ``inspect`` gives none, so it comes last."""

    def run(*arguments):
        code, _, error = cli(*arguments)
        if code:
            raise QuantdockError(error)
        return {}

    def converted(folder):
        shutil.rmtree(scratch / "out", ignore_errors=True)
        run("convert", folder, "--to=dense", "--dtype=float32", "--verify", "-o", scratch / "out")
        return load_file(scratch / "out/model.safetensors")

    def in_transformers(folder):
        return {"": prompt_logprobs(quantdock.load_model(folder, dtype="float32"), TOKENS)}

    def streamed_to_vllm(folder):
        stream = Assembler(Checkpoint(folder))(load_file(folder / "model.safetensors").items())
        return {
            n: torch.cat([w.dequantize() for w in t.weights()]) if isinstance(t, PackedLayer) else t
            for n, t in stream
        }

    def read_by_tgi(folder):
        source = TensorSource(checkpoint := Checkpoint(folder))
        packed = {name: source.weight(name, "cpu").dequantize() for name in checkpoint.layers}
        return packed | {name: source.get_tensor(name) for name in checkpoint.dense_names}

    return {
        "convert": converted,
        "load_model": in_transformers,
        "vLLM": streamed_to_vllm,
        "TGI": read_by_tgi,
        "inspect": lambda folder: run("inspect", folder),
    }


def zero_a_range(folder, rng):
    """From the middle of a row on, perhaps into the tensors that follow."""
    data = (folder / "model.safetensors").read_bytes()
    headers = Checkpoint(folder).files.contents(folder / "model.safetensors")
    offset, starts = len(data) - sum(each.nbytes for each in headers.values()), []
    for header in headers.values():
        row = header.shape[-1] * header.dtype.itemsize if len(header.shape) > 1 else 0
        if row and header.shape[-1] >= 32 and (rows := header.nbytes // row) >= 16:
            starts.append(
                (offset + rng.randrange(8, rows - 7) * row - row // 2, max(1024, 3 * row))
            )
        offset += header.nbytes
    start, least = rng.choice(starts)
    zero_bytes(folder, start / len(data), min(1, (start + least * 8 ** rng.random()) / len(data)))


def drop_a_tensor(folder, rng):
    edit(folder, lambda tensors: tensors.pop(rng.choice(sorted(tensors))))


def put_in_a_nan(folder, rng):
    def change(tensors):
        tensor = tensors[rng.choice(sorted(n for n, t in tensors.items() if t.is_floating_point()))]
        tensor.view(-1).view(SAME_SIZE[tensor.itemsize])[rng.randrange(tensor.numel())] = -1

    edit(folder, change)


def change_a_type(folder, rng):
    def change(tensors):
        tensor = tensors[name := rng.choice(sorted(tensors))]
        is_float = tensor.is_floating_point()
        tensors[name] = tensor.view(SAME_SIZE[tensor.itemsize]) if is_float else tensor.float()

    edit(folder, change)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("format", FORMATS)
def test_damage_is_refused_or_changes_no_number(format, seed, intact, cli, tmp_path):
    rng, ways_in = random.Random(f"{format} {seed}"), doors(cli, tmp_path)
    if format == "dense":
        del ways_in["convert"]
    for damage in zero_a_range, drop_a_tensor, put_in_a_nan, change_a_type:
        damage(folder := shutil.copytree(intact[format], tmp_path / damage.__name__), rng)
        refused = []
        for door, numbers in ways_in.items():
            try:
                found = numbers(folder)
            except QuantdockError:
                refused.append(door)
                continue
            expected, place = numbers(intact[format]), f"{damage.__name__} through {door}"
            # An engine's own model notices what does not arrive.
            assert door in ("vLLM", "TGI") or found.keys() == expected.keys(), place
            assert all(torch.equal(found[name], expected[name]) for name in found), place
        assert not refused or "inspect" in refused, damage.__name__


@pytest.mark.parametrize("damage", NAMED_DAMAGE)
def test_every_command_and_loader_names_the_damage(damage, intact, cli, tmp_path):
    from transformers import AutoModelForCausalLM

    import quantdock.hf

    change, cause = NAMED_DAMAGE[damage]
    change(folder := shutil.copytree(intact["rotorquant"], tmp_path / "packed"))
    (text := tmp_path / "text.txt").write_text("A sentence to score. " * 40)
    commands = [("chat", folder, "--prompt=Hello"), ("eval", folder, "--text", text)]
    if damage != "scales of zeros":
        change(dense := shutil.copytree(intact["dense"], tmp_path / "dense"))
        commands += [("inspect", dense), ("eval", dense, "--text", text)]
        commands += [
            ("quantize", dense, "--method=rtn", "--calibration", text, "-o", tmp_path / "q")
        ]

    def fail(command):
        code, _, error = cli(*command)
        raise QuantdockError(error if code else f"{command[0]} ran")

    def as_the_published_script(folder):
        rotorquant_weights.dequantize_to_state_dict(
            rotorquant_weights.load_quantized_package(folder)
        )

    loaders = [AutoModelForCausalLM.from_pretrained, as_the_published_script]
    calls = [(each, folder) for each in (*doors(cli, tmp_path).values(), *loaders)]
    for call, argument in *calls, *((fail, command) for command in commands):
        with pytest.raises(QuantdockError, match=cause):
            call(argument)
    if damage != "NaN":
        with pytest.raises(QuantdockError, match=cause):
            quantdock.load_linear(folder, "model.layers.0.self_attn.k_proj")


@pytest.mark.parametrize("format", ["ct-w4-asymmetric", "fp8-block"])
def test_damage_is_not_handed_to_a_host_that_reads_the_format_too(format, intact, tmp_path):
    halved, unscaled = (shutil.copytree(intact[format], tmp_path / name) for name in "ab")
    zero_bytes(halved, 0.5, 1)
    edit(unscaled, lambda tensors: tensors.pop(min(n for n in tensors if "weight_scale" in n)))
    for folder in halved, unscaled:
        with pytest.raises(DamagedFile):
            holds_packed_layers(folder)


@pytest.mark.parametrize("target", ["gptq", "awq", "rotorquant"])
def test_pruned_rows_and_dead_experts_load(target, tmp_path):
    """Zeroed before rounding in the first block, and in the stored tensors in the second."""

    def prune(tensors):
        for name, tensor in tensors.items():
            if "layers.0.block_sparse_moe.experts.3." in name:
                tensor.zero_()
            elif tensor.ndim == 2 and "gate" not in name:
                tensor[5:40], tensor[:, :32], tensor[-16:] = 0, 0, 0

    def switch_off(tensors):
        for name, tensor in tensors.items():
            stem, _, suffix = name.rpartition(".")
            is_dead = "1.block_sparse_moe.experts.2." in name and suffix == "scales"
            if is_dead or ("1.block_sparse_moe.experts.3." in name and suffix[0] in "qs"):
                tensor.zero_()
            elif stem.endswith("1.self_attn.o_proj") and suffix == "scales":
                (tensor if target == "rotorquant" else tensor.T)[7:90] = 0

    edit(dense := save_dense(tiny_model("mixtral"), tmp_path / "dense"), prune)
    Checkpoint(dense).check_dense_values()
    edit(folder := quantize_folder(dense, tmp_path / "packed", target), switch_off)
    assert (
        not Checkpoint(folder).weight("model.layers.1.block_sparse_moe.experts.3.w1").decode().any()
    )
    found = quantdock.load_model(folder, dtype="float32", dequantize=True)
    expected = prompt_logprobs(dequantized_model(folder), TOKENS)
    torch.testing.assert_close(prompt_logprobs(found, TOKENS), expected, atol=1e-4, rtol=0)


def test_a_shard_may_end_in_a_dead_expert_but_not_in_the_middle_of_one(tmp_path):
    experts = {f"mlp.experts.{i}.up_proj.weight": torch.randn(64, 64) for i in range(2)}
    (folder := save_dense(tiny_model(), tmp_path)).joinpath("config.json").unlink()
    edit(folder, lambda tensors: (tensors.clear(), tensors.update(experts)))
    edit(folder, lambda tensors: tensors["mlp.experts.1.up_proj.weight"].zero_())
    assert len(Checkpoint(folder).dense_names) == 2
    edit(folder, lambda tensors: tensors["mlp.experts.0.up_proj.weight"].view(-1)[-100:].zero_())
    with pytest.raises(QuantdockError, match="download that stopped"):
        Checkpoint(folder)


@pytest.mark.parametrize(("start", "cause"), [(0, "all zeros"), (100, "a range of zeros")])
def test_an_order_of_inputs_that_was_zeroed(start, cause, intact, tmp_path):
    folder = shutil.copytree(intact["gptq"], tmp_path / "model")
    edit(folder, lambda tensors: tensors["model.layers.0.mlp.up_proj.g_idx"][start:].zero_())
    with pytest.raises(QuantdockError, match=f"up_proj: .*g_idx .*{cause}"):
        Checkpoint(folder).describe()
