"""What an engine gives for a prompt and for its own continuation, against Transformers."""

import traceback
from dataclasses import dataclass

import torch

from quantdock.checkpoint.read.reader import Checkpoint
from tests import engines
from tests.models import dequantized_model, prompt_logprobs

TOKENS = torch.randint(3, 64, (48,), generator=torch.Generator().manual_seed(0)).tolist()
PROMPTS = [
    torch.randint(3, 96, (n,), generator=torch.Generator().manual_seed(n)) for n in (45, 3, 20)
]
EXACT = {"QUANTDOCK_KERNEL": "cpu-exact"}
FLOAT32_ERROR = 1e-3  # far inside the promised 0.05, so that one misplaced group shows


@dataclass
class Scores:
    tokens: list  # the prompt, then what the engine generated
    logprobs: torch.Tensor
    packed_bytes: int
    packed_layers: set  # the last part of each one's name

    def error(self, reference):
        """The larger of the mean errors over the prompt and over the decoded tokens."""
        errors = (self.logprobs - prompt_logprobs(reference, self.tokens)).abs()
        parts = errors[: len(TOKENS) - 1], errors[len(TOKENS) - 1 :]
        return float(torch.stack([part.mean() for part in parts]).max())


def tokens_and_logprobs(output):
    """A request's prompt and answer, and the log-probability of each token after the first."""
    tokens = [*output.prompt_token_ids, *output.outputs[0].token_ids]
    steps = zip([*output.prompt_logprobs[1:], *output.outputs[0].logprobs], tokens[1:], strict=True)
    return tokens, torch.tensor([step[token].logprob for step, token in steps])


def scores_of(llm, **generate_options):
    from vllm import SamplingParams

    params = SamplingParams(
        max_tokens=12, ignore_eos=True, seed=0, prompt_logprobs=0, logprobs=0, detokenize=False
    )
    (output,) = llm.generate(
        {"prompt_token_ids": TOKENS}, params, use_tqdm=False, **generate_options
    )
    tokens, logprobs = tokens_and_logprobs(output)
    return Scores(
        tokens, logprobs, max(llm.apply_model(packed_bytes)), llm.apply_model(packed_layers)[0]
    )


def scores_in_turn(folders, options):
    """Of several engines in one process: each folder's ``Scores``, or its traceback."""
    from vllm.distributed import destroy_model_parallel

    found = {}
    for folder in folders:
        try:
            found[folder] = scores_of(engines.load(folder, **options))
        except Exception:
            found[folder] = traceback.format_exc()
        destroy_model_parallel()
    return found


def generate_together(folder, **options):
    """Prompts arrive in chunks beside other requests' decoding."""
    from vllm import SamplingParams

    llm = engines.load(folder, **options, max_num_batched_tokens=16)
    params = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=0, top_p=0.9, detokenize=False)
    prompts = [{"prompt_token_ids": prompt.tolist()} for prompt in PROMPTS]
    results = []
    for output in llm.generate(prompts, params, use_tqdm=False):
        steps = zip(output.outputs[0].logprobs, output.outputs[0].token_ids, strict=True)
        tokens = [*output.prompt_token_ids, *output.outputs[0].token_ids]
        results.append((tokens, torch.tensor([step[token].logprob for step, token in steps])))
    return results, llm


def packed_bytes(model):
    buffers = model.named_buffers()
    return sum(tensor.nbytes for name, tensor in buffers if ".packed." in name)


def packed_layers(model):
    return {name.split(".")[-2] for name, _ in model.named_modules() if name.endswith(".packed")}


def measure(folder, env=EXACT, **options):
    """A ``Result`` with the ``Scores`` of a new engine, in float32 unless told."""
    options = {"dtype": "float32", "max_model_len": 64, **options}
    return engines.run(lambda: scores_of(engines.load(folder, **options)), env=env)


def assert_serves(folder, **options):
    result = measure(folder, **options)
    assert result.value.error(dequantized_model(folder)) < FLOAT32_ERROR
    return result


def stored_bytes(folder):
    return sum(layer.nbytes for layer in Checkpoint(folder).layers.values())


def rounded_at_load(model, bits=4, group_size=128, device="cpu"):
    """Give a dense model the weights that ``--quantization rotorquant`` should."""
    from quantdock.quantize.rounding.data_free import quantize_uncalibrated

    for name, parameter in model.named_parameters():
        is_language = ".layers." in name and "vision" not in name
        if is_language and parameter.ndim > 1 and not name.endswith(".gate.weight"):
            rows = parameter.data.flatten(0, -2).to(device)
            rounded = quantize_uncalibrated(rows, bits, group_size).dequantize()
            parameter.data = rounded.cpu().view(parameter.shape)
    return model
