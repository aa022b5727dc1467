import pytest
import torch

from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.quantize.methods.omniquant import EquivalentTransform
from quantdock.quantize.methods.task import Task
from quantdock.quantize.model.observe import observe
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.model.streams import Streams
from quantdock.quantize.model.survey import survey
from quantdock.quantize.recipe import Recipe
from quantdock.quantize.rounding.grid import Precision
from tests import engines
from tests.models import dequantized_model, prompt_logprobs
from tests.quantize.tiny import FAMILIES, TOKENS, divergence, quantize, slow

CPU = torch.device("cpu")
OPT_350M = {"do_layer_norm_before": False, "word_embed_proj_dim": 64}
QUICK = [("llama", "omniquant"), ("mixtral", "rotorquant"), ("llama", "awq")]
SHAPES = [
    *((family, {}) for family in FAMILIES),
    ("opt", OPT_350M),
    ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 64}),
    ("gemma2", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}),
]


@pytest.mark.parametrize("initialization", ["searched", "paper"])
@pytest.mark.parametrize(("family", "config"), SHAPES)
@torch.no_grad()
def test_folding_any_scales_leaves_the_function_unchanged(dense, family, config, initialization):
    folder = dense(family, **config)
    model, recipe = StreamedModel(folder, CPU), Recipe(initialization=initialization)
    model.open_files()
    found, generator = survey(model, recipe), torch.Generator().manual_seed(0)
    with Streams(model, CPU) as streams:
        streams.start(TOKENS[None])
        while name := streams.block:
            block, calls = found.blocks[name], streams.calls
            with model.loaded(name):
                task = Task(
                    block, recipe, dict.fromkeys(block.anatomy.layers, Precision(4, 32)), [], []
                )
                let = EquivalentTransform(task, observe(block, calls, traced=False))
                assert (let.key_logs is None) == (initialization != "paper" or family.endswith("3"))
                for logs in let.parameters():
                    logs += torch.randn(logs.shape, generator=generator)
                before = block.tensors()
                block.assign(let.fold(before))
                value = block.anatomy.stages[0].layers[2]
                assert not torch.allclose(block.weight(value), before[f"{value}.weight"], atol=0.1)
                block.answer(calls[0])
            streams.advance()
        logits = streams.finish(0)[0]
    expected = dequantized_model(folder)(TOKENS[None]).logits[0]
    torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)


@pytest.fixture(scope="module")
def quantized(dense, tmp_path_factory):
    outputs = {}

    def make(family, method="omniquant"):
        if (family, method) not in outputs:
            output = tmp_path_factory.mktemp(family) / method
            quantize(dense(family), output, method=method)
            outputs[family, method] = output
        return outputs[family, method]

    return make


@pytest.mark.parametrize(
    ("family", "method"),
    [
        *QUICK,
        ("gemma2", "omniquant"),
        ("opt", "awq"),
        *slow(
            *((family, "omniquant") for family in ("qwen2", "qwen3", "mistral", "gemma3", "opt"))
        ),
        *slow(("gemma2", "rotorquant"), ("gemma2", "awq"), ("opt", "rotorquant")),
        *slow(("llama", "rotorquant"), ("mixtral", "omniquant"), ("mixtral", "awq")),
    ],
)
def test_each_method_beats_plain_rounding(dense, quantized, family, method):
    original = dequantized_model(dense(family))
    tokens = torch.randint(3, 256, (256,), generator=torch.Generator().manual_seed(1))
    own, plain = (
        divergence(original, dequantized_model(quantized(family, each)), tokens)
        for each in (method, "rtn")
    )
    assert 0 < own < plain


def test_fused_layers_share_one_transform(quantized):
    checkpoint = Checkpoint(quantized("mixtral", "rotorquant"))
    for fused in (["q_proj", "k_proj", "v_proj"], ["w1", "w3"]):
        names = [n for n in checkpoint.layers if ".layers.0." in n and n.endswith(tuple(fused))]
        first, *others = (checkpoint.weight(name).rotation for name in names)
        assert len(others) >= 2 and all(first.equals(other) for other in others)
        assert first.input_scales.std() > 0


@pytest.mark.engine
@pytest.mark.parametrize(
    ("family", "method"),
    [
        *QUICK,
        *slow(*((family, "omniquant") for family in FAMILIES if family not in ("llama", "gemma3"))),
    ],
)
def test_real_vllm_serves_the_output(quantized, family, method):
    folder = quantized(family, method)
    served = engines.score(folder, TOKENS, env={"QUANTDOCK_KERNEL": "cpu-exact"}, dtype="float32")
    expected = prompt_logprobs(dequantized_model(folder), TOKENS)
    assert (served.value - expected).abs().mean() < 0.01
