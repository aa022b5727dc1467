"""`quantize --dry-run` without the weights, against the same run with them."""

import re

import huggingface_hub
import pytest

from tests.fit.configs import CONFIGS, saved
from tests.models import save_dense, tiny_model


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("dry")
    model = tiny_model(hidden_size=256, intermediate_size=768, num_hidden_layers=1)
    model.config.architectures = [type(model).__name__]
    model.half().config.save_pretrained(root / "config")
    return save_dense(model, root / "whole"), root / "config"


@pytest.mark.parametrize(
    "flags",
    [
        "--bits 3 --head-bits 3",
        "--recipe mixed",
        "--method rotorquant --bits 2",
        "--target transformers --size 640kB",
    ],
)
def test_the_estimate_is_near_what_the_weights_give(cli, folders, flags):
    printed = (cli("quantize", folder, "--dry-run", *flags.split())[1] for folder in folders)
    plans = (re.search(r"([\d.]+) kB, with ([\d.]+) bits", each).groups() for each in printed)
    (size, bits), (estimated_size, estimated_bits) = (map(float, plan) for plan in plans)
    assert estimated_size == pytest.approx(size, rel=0.06)
    assert estimated_bits == pytest.approx(bits, abs=0.02)


@pytest.fixture
def from_hub(cli, tmp_path, monkeypatch):
    def snapshot(_, allow_patterns, **__):
        assert not any(pattern.endswith((".safetensors", ".bin")) for pattern in allow_patterns)
        return saved(CONFIGS["Qwen3-32B"], tmp_path / "snapshot")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    return lambda *flags: "".join(cli("quantize", "Qwen/Qwen3-32B", *flags)[1:])


def test_a_dry_run_downloads_no_weights(from_hub):
    assert "about 19.3" in from_hub("--dry-run")  # as Qwen3-32B-AWQ, which is packed alike
    assert "with 3.5" in from_hub("--size", "15GB", "--dry-run")
    assert "is about 8.7" in from_hub("--size", "5GB", "--dry-run")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method awq --bits 3", "AWQ's layout has 4 bits"),
        ("--method awq --size 15GB", "cannot mix"),
        ("--method rotorquant --bits 8", "no 8-bit codebook"),
    ],
)
def test_a_width_that_the_method_lacks_is_refused_before_any_download(
    from_hub, tmp_path, flags, message
):
    assert message in from_hub(*flags.split(), "--dry-run")
    assert message in from_hub(*flags.split(), "-o", tmp_path / "out")
