import json
import math
import subprocess
import sys

import pytest
import yaml

from quantdock.modeling.evaluation import encode, load_tokenizer
from tests.models import dequantized_model, prompt_logprobs, quantize_folder, save_dense, tiny_model

TEXT = "The quick brown fox jumps over the lazy dog."


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["gptq", "rotorquant"])
def test_the_harness_gives_the_models_own_likelihood(tmp_path, layout):
    pytest.importorskip("lm_eval")
    dense = save_dense(tiny_model(), tmp_path / "dense")
    packed = quantize_folder(dense, tmp_path / "a packed, model", layout, bits=3)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"text": TEXT}))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text}}",
        "metric_list": [{"metric": "bits_per_byte"}],
    }
    (tmp_path / "task.yaml").write_text(yaml.safe_dump(task))
    flags = "--tasks", "local", "--include_path", tmp_path, "--output_path", tmp_path / "out"
    subprocess.run([sys.executable, "-m", "quantdock", "lm-eval", packed, *flags], check=True)

    (report,) = (tmp_path / "out").rglob("results*.json")
    tokenizer = load_tokenizer(dense)
    ids = [tokenizer.bos_token_id, *encode(tokenizer, TEXT)]
    bits = -float(prompt_logprobs(dequantized_model(packed), ids).sum()) / math.log(2)
    found = json.loads(report.read_text())["results"]["local"]["bits_per_byte,none"]
    assert found == pytest.approx(bits / len(TEXT), rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--tasks a model", "name the model first"),
        ("model --model hf", "drop --model"),
        ("model --device=cpu", "drop --device"),
    ],
)
def test_flags_that_would_be_ignored_are_refused(cli, arguments, message):
    code, _, error = cli("lm-eval", *arguments.split())
    assert code == 1 and message in error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tasks absent", "absent"),
        ("--model_args peft=adapter", "peft in --model_args has no effect"),
        ("--model_args load_in_4bit=True", "load_in_4bit in --model_args has no effect"),
        ("--model_args pretrained=other", "pretrained in --model_args has no effect"),
    ],
)
def test_what_the_harness_would_ignore_or_lacks_is_one_line(tmp_path, flags, message):
    pytest.importorskip("lm_eval")
    command = [sys.executable, "-m", "quantdock", "lm-eval", save_dense(tiny_model(), tmp_path)]
    tasks = [] if "--tasks" in flags else ["--tasks", "hellaswag"]
    done = subprocess.run([*command, *tasks, *flags.split()], capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert message in done.stderr.partition("error: ")[2]
