"""Score a model with lm-eval through `vllm serve`, on a task made from a local text.

    python -m benchmarks.quality.served MODEL --text eval.txt [--lm-eval PROGRAM]

The task is lm-eval's own measure of perplexity, over the text's first long paragraphs.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import yaml

from quantdock.bench.server import VLLM, running
from quantdock.checkpoint.store.files import read_text

_SHORTEST_PARAGRAPH = 400  # characters
_CONTEXT = 1024


def write_task(folder: Path, text: str, count: int) -> None:
    paragraphs = [line for line in text.splitlines() if len(line) >= _SHORTEST_PARAGRAPH][:count]
    rows = folder / "rows.jsonl"
    rows.write_text("".join(json.dumps({"text": each}) + "\n" for each in paragraphs))
    task = {
        "task": "local_text",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(rows)}},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text}}",
        "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
    }
    (folder / "task.yaml").write_text(yaml.safe_dump(task))


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--paragraphs", type=int, default=24)
    parser.add_argument("--lm-eval", default="lm_eval", help="it needs the extra `api`")
    args = parser.parse_args()
    serve = [*VLLM, "serve", args.model, "--max-model-len", _CONTEXT, "--dtype", "float32"]
    with tempfile.TemporaryDirectory() as folder, running(serve, args.model) as server:
        write_task(Path(folder), read_text(args.text), args.paragraphs)
        client = {"model": args.model, "base_url": f"{server.url}/v1/completions"}
        client["max_length"] = _CONTEXT
        command = [args.lm_eval, "--model", "local-completions", "--model_args", json.dumps(client)]
        subprocess.run([*command, "--include_path", folder, "--tasks", "local_text"], check=True)


if __name__ == "__main__":
    main()
