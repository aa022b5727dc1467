"""Every architecture that vLLM and Transformers share, packed against its dense twin.

    python -m tests.conformance.sweep [ARCHITECTURE ...]

Without names it sweeps all, and writes the table in docs/models.md.
"""

import contextlib
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tests import engines, manual
from tests.conformance import images, loaded
from tests.conformance.tiny import tiny
from tests.conformance.twins import write_twins

WORKS, REFUSED, WRONG, NO_TWIN = "works", "refused", "wrong", "no twin"
TOLERANCE = 1e-3
ENVIRONMENT = {"QUANTDOCK_KERNEL": "cpu-exact", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
# vLLM's own model gives other numbers than Transformers', dense too.
UNLIKE_TRANSFORMERS = (
    "Cohere2VisionForConditionalGeneration",  # for text as well
    "PaliGemmaForConditionalGeneration",  # vLLM keeps the text of its prefix causal
)


@dataclass
class Outcome:
    architecture: str
    verdict: str
    note: str = ""
    kinds: list = field(default_factory=list)
    compared: str = "Weights"
    log: str = ""


def architectures():
    import transformers
    from vllm import ModelRegistry

    return sorted(set(ModelRegistry.get_supported_archs()) & set(dir(transformers)))


def run(function, *arguments, before=lambda: None):
    return engines.run(lambda: (before(), function(*arguments))[1], env=ENVIRONMENT).value


def attempt(function, *arguments):
    """None for what the dense twin cannot do here."""
    with contextlib.suppress(engines.EngineError):
        return run(function, *arguments)
    return None


def twins(architecture, root, changes):
    model, processor = tiny(architecture, **changes), None
    if hasattr(model.config, "vision_config"):
        with contextlib.suppress(Exception):  # it is then tried on text alone
            processor = images.processor_for(model)
    return *write_twins(model, Path(root), processor), processor is not None


def check(architecture, sabotage=lambda: None, **changes):
    """``sabotage`` runs before the packed model loads."""
    with tempfile.TemporaryDirectory() as root:
        try:
            dense, packed, takes_images = run(twins, architecture, root, changes)
            expected, kinds, _ = run(loaded.weights, dense)
        except engines.EngineError as error:
            return Outcome(architecture, NO_TWIN, error.reason, log=error.log)
        output = attempt(loaded.outputs, dense, "multimodal" in kinds)
        seen = attempt(loaded.outputs_for_an_image, dense) if takes_images else None
        try:
            found, _, (layers, has_dense_experts) = run(loaded.weights, packed, before=sabotage)
            differing = [name for name in expected if _differ(found.get(name), expected[name])]
            if output is not None:
                ours = run(loaded.outputs, packed, "multimodal" in kinds, before=sabotage)
                differing += ["the output"] * _differ(ours, output)
            if seen is not None:
                ours = run(loaded.outputs_for_an_image, packed, before=sabotage)
                differing += ["the output for an image"] * _differ(ours[2], seen[2])
        except engines.EngineError as error:
            kind, _, reason = error.reason.replace(f"{packed}: ", "").partition(": ")
            verdict = REFUSED if kind == "QuantdockError" else WRONG
            return Outcome(architecture, verdict, reason, kinds, log=error.log)
        compared = "Weights" + ", text" * (output is not None) + ", image" * (seen is not None)
        # Twins share our attention, so only Transformers can show that its mask is wrong.
        if seen is not None and architecture not in UNLIKE_TRANSFORMERS:
            theirs = attempt(images.in_transformers, dense, architecture, *seen[:2])
            if theirs is not None:
                differing += ["an image, from Transformers"] * _differ(ours[2], theirs)
                compared += ", Transformers"
    if differing:
        return Outcome(architecture, WRONG, ", ".join(differing[:3]), kinds)
    notes = ["Its layers are expanded at load"] * (not layers)
    notes += ["Its stacked experts were left dense"] * has_dense_experts
    return Outcome(architecture, WORKS, ". ".join(notes), kinds, compared)


def _differ(found, expected):
    if found is None or found.shape != expected.shape:
        return True
    if expected.is_complex():
        found, expected = torch.view_as_real(found), torch.view_as_real(expected)
    size = float(expected.double().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    return not torch.allclose(found.double(), expected.double(), 0, TOLERANCE * size)


def table(outcomes):
    rows = [
        [
            f"`{each.architecture}`",
            ", ".join(each.kinds),
            "Refused" if each.verdict == REFUSED else each.compared,
            each.note.replace("|", "\\|"),
        ]
        for each in outcomes
        if each.verdict != NO_TWIN
    ]
    return manual.table(["Architecture", "Kind", "Compared", "Note"], rows)


def main(names):
    outcomes = []
    with ThreadPoolExecutor(2) as pool:
        for each in pool.map(check, names or engines.run(architectures).value):
            outcomes.append(each)
            if each.verdict == WRONG:
                print(each.log[-4000:])
            print(each.architecture, each.verdict, each.compared, each.note[:200], flush=True)
    if any(each.verdict == WRONG for each in outcomes):
        sys.exit(f"Wrong: {[each.architecture for each in outcomes if each.verdict == WRONG]}")
    if not names:
        manual.write("models.md", "models", table(outcomes))


if __name__ == "__main__":
    main(sys.argv[1:])
