"""``quantdock lm-eval``."""

import json
import os
import sys
from importlib.util import find_spec
from inspect import signature
from typing import Any

import typer

from quantdock.checkpoint.store.files import locate
from quantdock.cli.parts.checks import find_model
from quantdock.cli.parts.options import Model, Revision, RunDtype, TrustRemoteCode, ZeroPoints
from quantdock.errors import QuantdockError

EXAMPLES = ["lm-eval my-model --tasks hellaswag,arc_easy --batch_size 8"]
SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}


def lm_eval(
    context: typer.Context,
    model: Model,
    dtype: RunDtype = None,
    revision: Revision = None,
    zero_points: ZeroPoints = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Run lm-evaluation-harness on a model. Other flags, such as --tasks, go to it."""
    if model.startswith("-") and not os.path.exists(model):
        raise QuantdockError(f"name the model first, as in: quantdock {EXAMPLES[0]}")
    flags = {argument.partition("=")[0] for argument in context.args}
    if taken := sorted(flags & {"--model", "-M", "--device"}):
        raise QuantdockError(
            f"quantdock loads the model, on the GPU if there is one: drop {taken[0]}"
        )
    folder = find_model(model, revision)
    if find_spec("lm_eval") is None:
        raise QuantdockError("lm-evaluation-harness is not installed: pip install 'lm_eval[hf]'")

    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.registry import register_model
    from lm_eval.models.huggingface import HFLM

    from quantdock.cli.parts.loading import load_to_run, require_tokenizer

    tokenizer = require_tokenizer(model, folder, trust_remote_code)
    for_loading = signature(HFLM._create_model).parameters.keys() - {"trust_remote_code"}
    heeded = signature(HFLM).parameters.keys() - for_loading

    # Its own `hf` asks Transformers what the quantization config means, before any loader of ours.
    @register_model("quantdock")
    class Quantized(HFLM):
        def __init__(self, pretrained: str, **options: Any) -> None:
            # The harness would record these with the results, as if they had been applied.
            ignored = sorted(options.keys() - heeded) if pretrained == model else ["pretrained"]
            if ignored:
                raise QuantdockError(
                    f"quantdock loads the model, so {ignored[0]} in --model_args has no effect: "
                    "see `quantdock lm-eval --help`"
                )
            loaded = load_to_run(
                locate(model, revision),
                dtype,
                to_score=True,
                zero_points=zero_points,
                trust_remote_code=trust_remote_code,
            )
            super().__init__(loaded, **{"tokenizer": tokenizer} | options)

    named = ["--model", "quantdock", "--model_args", json.dumps({"pretrained": model})]
    sys.argv = ["quantdock lm-eval", "run", *named, *context.args]
    try:
        cli_evaluate()
    except ValueError as error:  # how it refuses a task's name, among other things
        raise QuantdockError(str(error)) from error
