"""One GGUF file in vLLM and in llama.cpp: KL divergence from the dense model, and size.

    python -m benchmarks.quality.gguf FILE DENSE_MODEL --text eval.txt [--perplexity PROGRAM]

llama-perplexity chooses the windows, and saves its log-probabilities for the second half of each.
It raises those that lie more than 16 below the best, so the same is done to every model's.
From 32 tokens at once, a build with BLAS multiplies in float32 and not by its own kernels.
"""

import argparse
import os
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantdock.bench.server import ENVIRONMENT
from quantdock.modeling.evaluation import logits_of
from quantdock.modeling.loader import load_model

_RANGE = 16


def from_llama_cpp(args: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """The windows' tokens, and the log-probabilities."""
    with tempfile.NamedTemporaryFile() as saved:
        options = {"-m": args.file, "-f": args.text, "--kl-divergence-base": saved.name}
        options |= {"-c": args.length, "-b": args.length, "--chunks": args.windows}
        options |= {"-ub": args.batch, "-t": torch.get_num_threads()}
        command = [args.perplexity, *(str(word) for pair in options.items() for word in pair)]
        subprocess.run(command, check=True, capture_output=True)
        data = Path(saved.name).read_bytes()
    length, vocabulary, count = np.frombuffer(data, np.int32, 3, offset=8).tolist()
    tokens = np.frombuffer(data, np.int32, count * length, offset=20)
    rows = np.frombuffer(data, np.uint16, offset=20 + tokens.nbytes)
    rows = rows.reshape(-1, 4 + vocabulary + vocabulary % 2)
    step, lowest = np.hsplit(rows[:, :4].copy().view(np.float32), 2)
    values = rows[:, 4 : 4 + vocabulary] * step + lowest
    return torch.tensor(tokens).long().view(count, length), torch.from_numpy(values)


def scored(logits: Iterable[Tensor], length: int) -> Tensor:
    values = torch.cat([each[length // 2 : length - 1] for each in logits]).float().log_softmax(-1)
    return values.maximum(values.amax(1, keepdim=True) - _RANGE)


def from_vllm(file: str, dtype: str, windows: Tensor) -> tuple[list[Tensor], int]:
    """The logits, and the bytes of the model's weights."""
    os.environ |= ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # to look into a worker of our own
    from vllm import LLM, SamplingParams

    def watch(model: Any) -> int:
        model.seen = []
        model.logits_processor.register_forward_hook(
            lambda *call: model.seen.append(call[2].clone())
        )
        weights = [*model.parameters(), *(t for n, t in model.named_buffers() if ".packed." in n)]
        return sum(tensor.nbytes for tensor in weights)

    llm = LLM(file, dtype=dtype, max_model_len=windows.shape[1] + 1, max_num_seqs=1)
    (size,), params = llm.apply_model(watch), SamplingParams(max_tokens=1, prompt_logprobs=0)
    llm.generate([{"prompt_token_ids": window} for window in windows.tolist()], params)
    (seen,) = llm.apply_model(lambda model: model.seen)
    return [each for each in seen if len(each) > 1], size


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("file")
    parser.add_argument("dense")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--perplexity", default="llama-perplexity")
    parser.add_argument("--batch", type=int, default=512, help="llama.cpp's tokens at once")
    parser.add_argument("--dtype", default="auto")
    args = parser.parse_args()
    windows, theirs = from_llama_cpp(args)
    logits, size = from_vllm(args.file, args.dtype, windows)
    with torch.no_grad():
        dense = logits_of(load_model(args.dense, dtype=torch.float32))
        true = scored(map(dense, windows), args.length)
    peer, own = ((true.exp() * (true - q)).sum(1) for q in (theirs, scored(logits, args.length)))
    error = (own - peer).std() / len(own) ** 0.5
    print(f"KL on {len(own)} tokens: llama.cpp {peer.mean():.4f}, ours {own.mean():.4f}")
    print(f"The standard error of the difference is {error:.4f}")
    print(f"Our weights take {size / Path(args.file).stat().st_size:.3f} of the file's size")


if __name__ == "__main__":
    main()
