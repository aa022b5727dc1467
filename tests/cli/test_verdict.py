import json
import re
import shlex

import numpy as np
import pytest
import torch

from quantdock.cli.evaluate.intervals import estimate, student_t
from tests.models import quantize_folder, save_dense, tiny_model

FEW = "--windows", 9, "--window-length", 64


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("verdict")
    dense = save_dense(tiny_model(num_hidden_layers=1), root / "dense")
    return dense, *(quantize_folder(dense, root / f"w{bits}", bits=bits) for bits in (8, 3))


@pytest.mark.parametrize(
    ("freedom", "printed"), [(1, 12.706), (5, 2.571), (30, 2.042), (1e4, 1.96)]
)
def test_students_t_is_as_in_the_tables(freedom, printed):
    assert student_t(freedom) == pytest.approx(printed, rel=1e-3)


def test_intervals_cover_the_truth_19_times_in_20():
    """Tokens share their window's level, have a long tail, and come from two unlike texts."""
    random, covered = np.random.default_rng(0), []
    for _ in range(400):
        texts = [
            [
                torch.from_numpy(level * random.gamma(8, 1 / 8) * random.exponential(size=50))
                for _ in range(7)
            ]
            for level in (1, 5)
        ]
        low, high = estimate(texts).positive_bounds()
        covered.append(low < 3 < high)
    assert 0.92 < np.mean(covered) < 0.98


def test_windows_of_one_document_do_not_pass_for_independent():
    """They share half their variance, as in WikiText. Taken one by one, they cover 7 in 10."""
    random, covered = np.random.default_rng(0), []
    for _ in range(400):
        documents = np.cumsum(random.random(32) < 1 / 4)
        levels = random.normal(size=33)[documents] + random.normal(size=32)
        low, high = estimate([torch.from_numpy(levels).split(1)]).bounds()
        covered.append(low < 0 < high)
    assert np.mean(covered) > 0.88


def test_each_of_several_models_gets_the_figures_that_it_gets_alone(cli, models):
    dense, *packed = models
    code, printed, error = cli("eval", *packed, "--baseline", dense, *FEW, "--json")
    assert code == 0, error
    wide, narrow = json.loads(printed)["models"]
    alone = json.loads(cli("eval", packed[1], "--baseline", dense, *FEW, "--json")[1])
    assert alone["models"] == [narrow] and narrow.items() <= alone.items()
    assert wide["baseline_perplexity"] == narrow["baseline_perplexity"]
    assert wide["kl_divergence_interval"][1] < narrow["kl_divergence_interval"][0]
    assert wide["verdict"] == "negligible" != narrow["verdict"]
    parts = narrow["by_text"]
    assert list(parts) == ["prose", "code", "chat"] and alone["windows"] == 9
    total = sum(part["kl_divergence"] * part["tokens"] for part in parts.values())
    assert total / narrow["tokens"] == pytest.approx(narrow["kl_divergence"])
    for key in "perplexity", "perplexity_change", "kl_divergence", "top1_agreement":
        low, high = narrow[f"{key}_interval"]
        assert low < narrow[key] < high


def test_max_kl_fails_only_the_model_that_is_over_it(cli, models):
    dense, wide, narrow = models
    code, printed, error = cli("eval", narrow, wide, "--baseline", dense, *FEW, "--max-kl", 0.01)
    assert code == 1 and re.search(rf"error: .*--max-kl 0.01: {narrow} has [\d.]+$", error)
    assert f"{wide} is closer to the baseline than {narrow}" in printed
    assert f"The smallest within --max-kl is {wide}." in printed
    assert cli("eval", wide, "--baseline", dense, *FEW, "--max-kl", 0.01)[0] == 0


def test_equal_models_are_not_ranked(cli, models):
    dense = models[0]
    code, printed, _ = cli("eval", dense, f"{dense}/", "--baseline", dense, *FEW, "--max-kl", 0)
    assert code == 0 and "cannot tell" in printed and "Try next" not in printed


def test_the_advice_can_be_run(cli, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "-a run").symlink_to(models[0])
    (tmp_path / "-w3").symlink_to(models[2])
    printed = cli("eval", "--baseline=-a run", *FEW, "--zero-points", "v1", "--", "-w3")[1]
    assert "quantdock distill ./-w3 --original './-a run' --zero-points v1 -o NEW" in printed
    commands = re.findall(r": quantdock (quantize .*) -o NEW", printed)
    assert len(commands) == 2
    for command in commands:
        flags = "--dry-run", "--calibration", __file__, "--samples", 2
        code, _, error = cli(*shlex.split(command), *flags)
        assert code == 0, error
