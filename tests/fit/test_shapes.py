"""Sizes from a config, against the models that Transformers builds and the files that we write."""

import io

import huggingface_hub
import pytest
import transformers

from quantdock.checkpoint.read.overview import Sizes
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.store.gguf.header import read_contents
from quantdock.errors import QuantdockError
from quantdock.fit.families import FAMILIES, counted_shape
from quantdock.fit.footprint import Footprint, Setup
from quantdock.fit.source import open_source
from tests.fit.configs import BILLIONS, CONFIGS, saved
from tests.gguf_files.written import write
from tests.golden_layers import GOLDEN
from tests.models import quantize_folder, save_dense, tiny_model

BASIC = {
    "hidden_size": 512,
    "intermediate_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 2048,
    "max_position_embeddings": 131072,
    "pad_token_id": None,
}
SIZES = "expert", "linear_", "lora_rank", "_head_dim", "moe_intermediate"


def bare(family):
    """With the sizes, and none of the keys that a published config may leave out."""
    usual = transformers.AutoConfig.for_model(family).to_dict().items()
    sizes = {key: value for key, value in usual if any(map(key.count, SIZES))}
    sizes = {key: value for key, value in sizes.items() if key not in FAMILIES[family]}
    return {"model_type": family} | sizes | BASIC


@pytest.mark.parametrize("name", CONFIGS)
def test_published_models_have_the_weights_that_their_makers_state(name, tmp_path):
    source = open_source(str(saved(CONFIGS[name], tmp_path)))
    assert source.shape.weights / 1e9 == pytest.approx(BILLIONS[name], rel=0.005)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_listed_family_is_the_model_that_transformers_builds(family, tmp_path, monkeypatch):
    built = counted_shape(saved(bare(family), tmp_path))
    monkeypatch.delattr("quantdock.fit.families.counted_shape")
    assert open_source(str(tmp_path)).shape == built


@pytest.mark.parametrize("family", ["granitemoehybrid", "starcoder2", "olmo3", "qwen2_moe"])
def test_other_families_are_built_and_counted(family, tmp_path):
    shape = open_source(str(saved({"model_type": family} | BASIC, tmp_path))).shape
    assert any(block.state_bytes for block in shape.blocks) == ("hybrid" in family)
    assert any(block.window for block in shape.blocks) == (family == "olmo3")
    assert bool(shape.experts) == ("moe" in family)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "novel"}, "does not know the model_type 'novel'"),
        ({"model_type": "jamba"}, "JambaForCausalLM has .* weights|does not state"),
        ({"hidden_size": "big"}, "hidden_size is 'big', not a whole number"),
        ({"num_hidden_layers": -1}, "num_hidden_layers is -1"),
        ({"num_hidden_layers": 10**9}, "over the limit"),
        ({"layer_types": ["full_attention"]}, "1 entries for 12 layers"),
        ({"layer_types": ["novel"] * 12}, "type 'novel' is not known"),
        ({"index_topk": 2048}, "with index_topk is not known"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
    ],
)
def test_what_cannot_be_sized_is_refused(change, message, tmp_path):
    with pytest.raises(QuantdockError, match=f"cannot be sized: .*({message})"):
        open_source(str(saved({"model_type": "llama"} | BASIC | change, tmp_path)))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_packed_folder_weighs_the_same_by_headers_and_by_config(family, tmp_path):
    dense = save_dense(tiny_model(family, hidden_size=256).half(), tmp_path / "dense")
    packed = quantize_folder(dense, tmp_path / "packed", bits=3, group_size=128, lm_head=True)
    on_disk = Sizes.of(Checkpoint(packed))
    by_headers = open_source(str(packed)).widths
    assert 1 < by_headers.layers / on_disk.bits_per_weight < 1.15 and by_headers.embedding == 16
    for path in packed.glob("*.safetensors"):  # as a clone without LFS leaves them
        path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert open_source(str(packed)).widths == pytest.approx(by_headers, rel=0.1)


def test_a_packed_folder_with_no_label_does_not_pass_for_dense():
    folder = GOLDEN / "checkpoints" / "llama_w4_v1"
    on_disk = Sizes.of(Checkpoint(folder)).bits_per_weight
    assert open_source(str(folder)).bits == pytest.approx(on_disk, rel=0.1)


@pytest.mark.parametrize("experts", [False, True])
def test_a_gguf_file_is_sized_from_its_header_here_or_on_the_hub(
    experts, cli, tmp_path, monkeypatch
):
    twin = write(path := tmp_path / "m-Q4_K_M.gguf", experts=experts)
    source, stored = open_source(str(path)), read_contents(path).tensors.values()
    assert source.shape.weights == pytest.approx(twin.num_parameters(), rel=0.01)
    parts = Footprint(source.shape, Setup(source.widths), None, None)
    held = parts.layers + parts.experts + parts.tables
    assert held == pytest.approx(sum(tensor.nbytes for tensor in stored), rel=0.04)

    read = []

    class Remote(io.BytesIO):
        def close(self):
            read.append(self.tell())

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: [path.name])
    monkeypatch.setattr(
        huggingface_hub.HfFileSystem, "open", lambda *_, **__: Remote(path.read_bytes())
    )
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    assert open_source("org/repo:Q4_K_M")[1:] == source[1:]
    assert read[0] <= min(tensor.offset for tensor in stored)
    assert "Plan: about" in cli("quantize", "org/repo:Q4_K_M", "--dry-run")[1]
