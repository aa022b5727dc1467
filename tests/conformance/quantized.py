"""Every architecture that has a tiny twin, through `quantize` and then Transformers and vLLM.

    python -m tests.conformance.quantized [ARCHITECTURE ...]

Without names it sweeps all, and writes its table in docs/models.md.
"""

import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from tests import engines, manual
from tests.conformance import loaded
from tests.conformance.sweep import ENVIRONMENT, NO_TWIN, REFUSED, WORKS, WRONG
from tests.conformance.tiny import tiny
from tests.models import save_dense
from tests.quantize.tiny import quantize

TOLERANCE = 2e-3
# The tiny tokenizer has a token for each character, and these are in no model's special range.
TEXT = torch.randint(40, 90, (8192,), generator=torch.Generator().manual_seed(1))
TESTED, CALIBRATED = TEXT[:512].view(8, 64), TEXT[512:]


@dataclass
class Outcome:
    architecture: str
    verdict: str
    note: str = ""
    error_ratio: float = 0.0  # the calibrated model's to round-to-nearest's
    served: bool = False
    log: str = ""


def with_outliers(model):
    """Real models have a few large channels, and that is what calibration finds."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 and re.search(r"\.\d+\..*(norm|ln).*weight$", name, re.I):
            parameter[::16] *= 4
            parameter[::16] += 1
            parameter /= 2
    return model


def quantize_both(architecture, root, changes, settings):
    """Gives the calibrated model's folder, and its error over that of rounding to nearest."""
    import quantdock.hf  # noqa: F401

    model = with_outliers(tiny(architecture, **changes))
    try:
        expected = _outputs(model)
    except Exception:  # it needs images or sound, or shrinking has broken it
        return None, 0.0
    save_dense(model, root / "dense")
    (text := root / "text.txt").write_text("".join(map(chr, CALIBRATED.tolist())))
    errors = {}
    for method in "rtn", settings.get("method", "omniquant"):
        own = settings | {"method": method, "samples": 32, "held_out": 1, "own_text": 0}
        quantize(root / "dense", root / method, calibration=text, **own)
        packed = type(model).from_pretrained(
            root / method, dtype=torch.float32, attn_implementation="eager"
        )
        errors[method] = _error(expected, _outputs(packed), model.can_generate())
    assert not [name for name, each in packed.named_parameters() if _is_dense(name, each)]
    return root / method, errors[method] / errors["rtn"]


@torch.no_grad()
def _outputs(model):
    return torch.cat([model(window[None])[0] for window in TESTED])


def _is_dense(name, parameter):
    return parameter.ndim == 3 and "experts." in name


def _error(expected, found, are_logits):
    if not are_logits:
        return float((found - expected).square().mean())
    true = expected.log_softmax(-1)
    return float((true.exp() * (true - found.log_softmax(-1))).sum(-1).mean())


def in_transformers(architecture, folder, tokens):
    import transformers

    import quantdock.hf  # noqa: F401

    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = getattr(transformers, architecture).from_pretrained(folder, **options)
    if not model.can_generate():
        return None
    with torch.no_grad():
        logprobs = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, torch.tensor(tokens)[1:, None])[:, 0]


def decoded(folder, output):
    from quantdock.cli.convert import OutputFormat, convert
    from quantdock.cli.parts.options import Dtype

    convert(str(folder), OutputFormat.dense, output, Dtype.float32, verify=True)
    return output


def check(architecture, kinds="", changes=None, **settings):
    def run(function, *arguments):
        return engines.run(function, *arguments, env=ENVIRONMENT).value

    def disagreement(folder):
        """vLLM's output, and how far Transformers is from it."""
        served = run(loaded.outputs, folder, "multimodal" in kinds)
        local = run(in_transformers, architecture, folder, loaded.TOKENS)
        if local is None or "embedder" in kinds:
            return served, None
        return served, float((served[: len(local)] - local).abs().max())

    with tempfile.TemporaryDirectory() as scratch:
        root, ratio = Path(scratch), 0.0
        try:
            folder, ratio = run(quantize_both, architecture, root, changes or {}, settings)
            if folder is None:
                return Outcome(architecture, NO_TWIN)
            if ratio >= 1:
                return Outcome(architecture, WRONG, "rounding to nearest is closer", ratio)
            try:
                served, distance = disagreement(folder)
            except engines.EngineError as error:
                try:
                    disagreement(root / "dense")
                except engines.EngineError:
                    return Outcome(architecture, WORKS, "vLLM cannot run the dense one here", ratio)
                raise error from None
            if distance is not None and distance < TOLERANCE:
                return Outcome(architecture, WORKS, "", ratio, True)
            # The engines differ on the dense model too, or there are no log-probabilities.
            twin = run(loaded.outputs, run(decoded, folder, root / "twin"), "multimodal" in kinds)
            excused = distance is None or disagreement(root / "dense")[1] > TOLERANCE
            if excused and (served - twin).abs().max() < TOLERANCE * max(1, twin.abs().max()):
                return Outcome(architecture, WORKS, "Compared with its dense twin", ratio, True)
            return Outcome(architecture, WRONG, f"vLLM differs by {distance}", ratio)
        except engines.EngineError as error:
            kind, _, reason = re.sub(rf"{root}/\w+: ", "", error.reason).partition(": ")
            verdict = REFUSED if kind == "QuantdockError" else WRONG
            return Outcome(architecture, verdict, reason, ratio, log=error.log)


def listed():
    """The architectures that have a twin, with their kinds."""
    return dict(re.findall(r"\| `(\w+)` \|(.*?)\|", manual.read("models.md", "models")))


def table(outcomes):
    rows = [
        [
            f"`{each.architecture}`",
            f"{each.error_ratio:.2f}" if each.error_ratio else "",
            "Refused" if each.verdict == REFUSED else "Both" if each.served else "Transformers",
            each.note.replace("|", "\\|"),
        ]
        for each in outcomes
        if each.verdict != NO_TWIN
    ]
    return manual.table(["Architecture", "Error against rounding", "Runs in", "Note"], rows)


def main(names):
    kinds, outcomes = listed(), []
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for each in pool.map(lambda name: check(name, kinds.get(name, "")), names or kinds):
            outcomes.append(each)
            if each.verdict == WRONG:
                print(each.log[-2500:])
            figures = f"{each.error_ratio:.2f}", "served" * each.served, each.note[:300]
            print(each.architecture, each.verdict, *figures, flush=True)
    if wrong := [each.architecture for each in outcomes if each.verdict == WRONG]:
        sys.exit(f"Wrong: {wrong}")
    if not names:
        manual.write("models.md", "quantized", table(outcomes))


if __name__ == "__main__":
    main(sys.argv[1:])
