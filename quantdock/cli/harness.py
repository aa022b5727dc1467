"""``quantdock lm-eval``."""

import json
import sys
from importlib.util import find_spec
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
    if model.startswith("-"):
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

    from quantdock.cli.parts.loading import load_to_run
    from quantdock.modeling.evaluation import load_tokenizer

    if (tokenizer := load_tokenizer(folder, trust_remote_code)) is None:
        raise QuantdockError(f"{model} has no tokenizer files: copy them from the base model")

    # Its own `hf` asks Transformers what the quantization config means, before any loader of ours.
    @register_model("quantdock")
    class Quantized(HFLM):
        def __init__(self, pretrained: str, **options: Any) -> None:
            loaded = load_to_run(
                locate(pretrained, revision),
                dtype and dtype.value,
                to_score=True,
                zero_points=zero_points,
                trust_remote_code=trust_remote_code,
            )
            super().__init__(loaded, **{"tokenizer": tokenizer} | options)

    named = ["--model", "quantdock", "--model_args", json.dumps({"pretrained": model})]
    sys.argv = ["quantdock lm-eval", "run", *named, *context.args]
    cli_evaluate()
