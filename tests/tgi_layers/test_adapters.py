"""LoRA adapters and Medusa heads on a packed model in the real TGI."""

import json
import multiprocessing.connection
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

from quantdock.errors import QuantdockError
from tests.models import dequantized_model
from tests.tgi_layers import real, tiny
from tests.tgi_layers.tiny import TOLERANCE, quantized

pytestmark = [pytest.mark.engine, real.needs_server]
exact_arithmetic = tiny.exact_arithmetic


def speculating(folder):
    """TGI fixes its attention at import. IPEX 2.7's default one crashes on any speculation."""
    real.ENVIRONMENT["ATTENTION"] = "paged"
    model = real.load(folder)
    return model.speculate, real.run(model)


def test_a_medusa_speculator_drafts_for_a_packed_model(tmp_path):
    folder, medusa = quantized(tmp_path, bits=3, lm_head=True), tmp_path / "medusa"
    config = {"medusa_num_heads": 1, "medusa_num_layers": 1, "base_model_name_or_path": str(folder)}
    shapes = {"0.0.linear.weight": (128, 128), "0.0.linear.bias": (128,), "0.1.weight": (256, 128)}
    medusa.mkdir()
    (medusa / "config.json").write_text(json.dumps(config))
    heads = {name: torch.full(shape, 0.01) for name, shape in shapes.items()}
    save_file(heads, medusa / "medusa_lm_head.safetensors")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        speculated, generation = pool.submit(speculating, medusa).result()
    assert speculated == 1 and generation.error(dequantized_model(folder)) < TOLERANCE


def with_adapter(base, folder, targets):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    config = LoraConfig(r=16, lora_alpha=16, target_modules=targets, init_lora_weights=False)
    adapted = get_peft_model(dequantized_model(base), config).eval()
    adapted.save_pretrained(folder)
    return adapted


def test_a_lora_adapter_matches_peft(tmp_path):
    folder = quantized(tmp_path, bits=3)
    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    adapted = with_adapter(folder, tmp_path / "adapter", targets)
    adapters = f"tuned={tmp_path / 'adapter'}"
    if torch.__version__ < "2.8" and not torch.cuda.is_available():
        with pytest.raises(QuantdockError, match=r"LoRA needs IPEX 2\.8"):
            real.load(folder, adapters=adapters)
        pytest.skip("TGI's LoRA needs IPEX 2.8 on a CPU")
    model = real.load(folder, adapters=adapters)
    tuned, base = real.run(model, adapter="tuned"), dequantized_model(folder)
    assert tuned.error(adapted) < TOLERANCE
    assert tuned.error(base) > 10 * TOLERANCE
    assert real.run(model).error(base) < TOLERANCE


@pytest.mark.parametrize("family", ["mixtral", "qwen3"])
def test_lora_is_refused_where_tgi_has_none(family, tmp_path):
    with pytest.raises(QuantdockError, match=f"no LoRA for {family}"):
        real.load(quantized(tmp_path, family, bits=3), adapters=f"tuned={tmp_path}")
