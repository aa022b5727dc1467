"""What only a process of its own can show: a real kill, and peak memory.

Run as a module, this file does the imports once and forks a child for each job.
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from quantdock.quantize import driver
from tests.conformance.tiny import tiny
from tests.models import quantize_folder, save_dense, tiny_model
from tests.quantize.tiny import contents, in_fp8, quantize


def outcomes(root, jobs):
    """Each job's exit code and peak resident bytes."""
    command = [sys.executable, "-m", "tests.quantize.test_processes", str(root), json.dumps(jobs)]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def test_a_killed_run_resumes_to_the_same_bytes(tmp_path):
    save_dense(tiny_model("gemma2"), tmp_path / "gemma")
    trained = {"source": "gemma", "samples": 3, "sequence_length": 16, "epochs": 1}
    jobs = {
        "whole": trained | {"output": "whole"},
        "killed": trained | {"output": "resumed", "killed_at": 1},
        "resumed": trained | {"output": "resumed", "killed_at": 0},  # if it started again
    }
    assert [code for code, _ in outcomes(tmp_path, jobs).values()] == [0, -signal.SIGKILL, 0]
    assert contents(tmp_path / "resumed") == contents(tmp_path / "whole")


@pytest.mark.slow
def test_peak_memory_does_not_grow_with_the_blocks(tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"Sentence {n * 7919}. " for n in range(200)))
    light = {"samples": 2, "group_size": 128, "error_feedback": False, "calibration": "text.txt"}
    light["own_text"] = 0  # as for a model too large for memory; writing keeps the blocks that fit
    jobs = {}
    for blocks in 2, 20:
        model = tiny_model(num_hidden_layers=blocks, hidden_size=512, intermediate_size=512)
        save_dense(model, tmp_path / f"in-{blocks}")
        jobs[blocks] = light | {"source": f"in-{blocks}", "output": f"out-{blocks}"}
    (code, short), (long_code, long) = outcomes(tmp_path, jobs).values()
    dense_bytes = (tmp_path / "in-20" / "model.safetensors").stat().st_size
    assert code == long_code == 0 and long - short < min(0.2 * short, 0.5 * dense_bytes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("LlamaForCausalLM", {"bits": 3.5}), ("Qwen3MoeForCausalLM", {"head_bits": 4})],
)
def test_peak_memory_does_not_grow_with_a_budget_or_with_experts(tmp_path, architecture, settings):
    (tmp_path / "text.txt").write_text("".join(f"Sentence {n * 7919}. " for n in range(600)))
    jobs = {}
    for blocks in 2, 20:
        shape = {"num_hidden_layers": blocks, "hidden_size": 384, "intermediate_size": 768}
        save_dense(tiny(architecture, **shape), tmp_path / f"in-{blocks}")
        names = {"source": f"in-{blocks}", "output": f"out-{blocks}", "calibration": "text.txt"}
        jobs[blocks] = settings | names | {"sequence_length": 256}
    (code, short), (long_code, long) = outcomes(tmp_path, jobs).values()
    print(f"{architecture}: {short >> 20} MiB with 2 blocks, {long >> 20} MiB with 20")
    assert code == long_code == 0 and long < 1.2 * short


@pytest.mark.slow
def test_a_quantized_source_takes_no_more_memory_than_a_dense_one(tmp_path):
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 49152}
    dense = save_dense(tiny_model(**shape).bfloat16(), tmp_path / "dense")
    in_fp8(dense, tmp_path)
    quantize_folder(dense, tmp_path / "gptq", group_size=128, lm_head=True)
    light = {"method": "rtn", "held_out": 0, "group_size": 128}  # so that decoding would show
    jobs = {n: light | {"source": n, "output": f"{n}-out"} for n in ("dense", "fp8", "gptq")}
    codes, peaks = zip(*outcomes(tmp_path, jobs).values(), strict=True)
    print({name: f"{peak >> 20} MiB" for name, peak in zip(jobs, peaks, strict=True)})
    assert not any(codes) and max(peaks) < 1.02 * peaks[0]


@pytest.mark.slow
def test_peak_memory_does_not_grow_with_the_text(tmp_path):
    save_dense(tiny_model(), tmp_path / "dense")
    page = "".join(f"Sentence {n * 7919}. " for n in range(600))[:10_000]
    record = json.dumps({"text": page})
    files = {  # the start, what is repeated, how often, and the end
        "small.jsonl": ("", record + "\n", 4, ""),
        "1GB.jsonl": ("", record + "\n", 100_000, ""),
        "1GB.json": ("[", record + ",", 100_000, record + "]"),
        "1GB.csv": ("id,text\n", f"1,{page}\n", 100_000, ""),
        "1GB.txt": ("", page + "\n", 100_000, ""),
        "100MB-record.jsonl": ('{"text": "', page, 10_000, '"}\n'),
        "100MB-turn.jsonl": ('{"messages": [{"role": "user", "content": "', page, 10_000, '"}]}'),
        "100MB-cell.csv": ("id,text\n1,", page, 10_000, "\n"),
    }
    peaks = {}
    for name, (start, middle, count, end) in files.items():
        with (tmp_path / name).open("w") as file:
            file.writelines([start, *[middle] * count, end])
        job = {"source": "dense", "output": f"{name}-out", "calibration": name, "samples": 4}
        code, peaks[name] = outcomes(tmp_path, {name: job})[name]
        (tmp_path / name).unlink()
        assert code == 0, name
    growth = {name: (peak - peaks["small.jsonl"]) >> 20 for name, peak in peaks.items()}
    print(f"MiB above the small file: {growth}")
    # One record is held whole, and `csv` takes four bytes a character.
    assert all(mib < (1000 if "100MB" in name else 300) for name, mib in growth.items())


def _job(killed_at=None, **settings):
    real = driver.METHODS["omniquant"]

    def method(task):
        if task.block.index == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(task)

    driver.METHODS["omniquant"] = method
    quantize(**settings)


if __name__ == "__main__":
    import multiprocessing

    from transformers import AutoTokenizer, Gemma2ForCausalLM, LlamaForCausalLM  # noqa: F401

    os.chdir(sys.argv[1])
    results = {}
    for name, job in json.loads(sys.argv[2]).items():
        child = multiprocessing.get_context("fork").Process(target=_job, kwargs=job)
        child.start()
        _, status, usage = os.wait4(child.pid, 0)
        results[name] = os.waitstatus_to_exitcode(status), usage.ru_maxrss * 1024
    print(json.dumps(results), flush=True)
    os._exit(0)  # multiprocessing would wait for the children again
