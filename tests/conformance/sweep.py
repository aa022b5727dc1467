"""Every architecture that vLLM and Transformers share, packed against its dense twin.

    python -m tests.conformance.sweep [ARCHITECTURE ...]

Without names it sweeps all, and writes the table in docs/models.md.
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tests import engines, manual
from tests.conformance import loaded
from tests.conformance.tiny import tiny
from tests.conformance.twins import write_twins

WORKS, REFUSED, WRONG, NO_TWIN = "works", "refused", "wrong", "no twin"
TOLERANCE = 1e-3
ENVIRONMENT = {"QUANTDOCK_KERNEL": "cpu-exact", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}


@dataclass
class Outcome:
    architecture: str
    verdict: str
    note: str = ""
    kinds: list = field(default_factory=list)
    ran: bool = False
    log: str = ""


def architectures():
    import transformers
    from vllm import ModelRegistry

    return sorted(set(ModelRegistry.get_supported_archs()) & set(dir(transformers)))


def check(architecture, sabotage=lambda: None, **changes):
    """``sabotage`` runs before the packed model loads."""

    def run(function, *arguments, before=lambda: None):
        return engines.run(lambda: (before(), function(*arguments))[1], env=ENVIRONMENT).value

    with tempfile.TemporaryDirectory() as root:
        try:
            dense, packed = run(lambda: write_twins(tiny(architecture, **changes), Path(root)))
            expected, kinds, _ = run(loaded.weights, dense)
        except engines.EngineError as error:
            return Outcome(architecture, NO_TWIN, error.reason, log=error.log)
        try:
            expected_output = run(loaded.outputs, dense, "multimodal" in kinds)
        except engines.EngineError:  # the twin loads but does not run here
            expected_output = None
        try:
            found, _, (layers, has_dense_experts) = run(loaded.weights, packed, before=sabotage)
            differing = [name for name in expected if _differ(found.get(name), expected[name])]
            if expected_output is not None:
                output = run(loaded.outputs, packed, "multimodal" in kinds, before=sabotage)
                differing += ["the output"] * _differ(output, expected_output)
        except engines.EngineError as error:
            kind, _, reason = error.reason.replace(f"{packed}: ", "").partition(": ")
            verdict = REFUSED if kind == "QuantdockError" else WRONG
            return Outcome(architecture, verdict, reason, kinds, log=error.log)
    if differing:
        return Outcome(architecture, WRONG, ", ".join(differing[:3]), kinds)
    notes = ["Its layers are expanded at load"] * (not layers)
    notes += ["Its stacked experts were left dense"] * has_dense_experts
    return Outcome(architecture, WORKS, ". ".join(notes), kinds, expected_output is not None)


def _differ(found, expected):
    if found is None or found.shape != expected.shape:
        return True
    size = float(expected.double().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    return not torch.allclose(found.double(), expected.double(), 0, TOLERANCE * size)


def table(outcomes):
    rows = [
        [
            f"`{each.architecture}`",
            ", ".join(each.kinds),
            "Refused"
            if each.verdict == REFUSED
            else "Weights and output"
            if each.ran
            else "Weights",
            each.note.replace("|", "\\|"),
        ]
        for each in outcomes
        if each.verdict != NO_TWIN
    ]
    return manual.table(["Architecture", "Kind", "Matches its dense twin in", "Note"], rows)


def main(names):
    outcomes = []
    with ThreadPoolExecutor(2) as pool:
        for each in pool.map(check, names or engines.run(architectures).value):
            outcomes.append(each)
            if each.verdict == WRONG:
                print(each.log[-4000:])
            print(each.architecture, each.verdict, "ran" * each.ran, each.note[:200], flush=True)
    if any(each.verdict == WRONG for each in outcomes):
        sys.exit(f"Wrong: {[each.architecture for each in outcomes if each.verdict == WRONG]}")
    if not names:
        manual.write("models.md", "models", table(outcomes))


if __name__ == "__main__":
    main(sys.argv[1:])
