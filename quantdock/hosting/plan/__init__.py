"""Which dtype, attention backend and overflow guard a model gets on a device, and why.

Nothing here imports torch or an engine, so a plan can be made for any GPU from any machine.
"""

import os
from dataclasses import dataclass
from typing import NamedTuple

from quantdock.errors import QuantdockError
from quantdock.hosting.plan.facts import (
    AMPERE,
    DTYPES,
    GUARDED_FAMILIES,
    OVERFLOWING_FAMILIES,
    Choices,
    Device,
    Engine,
    Model,
    dtype_name,
)

SWITCH_VARIABLE = "QUANTDOCK_PLAN"


def enabled(variable: str = SWITCH_VARIABLE) -> bool:
    """Whether engines should apply the plan, or what another ``variable`` switches."""
    return os.environ.get(variable, "").strip().lower() not in ("0", "off", "false", "no")


@dataclass(frozen=True)
class Plan:
    dtype: str
    dtype_reason: str
    attention: str | None  # None leaves the choice to the engine
    attention_reason: str
    guard: bool
    guard_reason: str
    warnings: tuple[str, ...] = ()

    def lines(self) -> list[str]:
        """The three decisions, without the warnings."""
        return [
            f"dtype {self.dtype}: {self.dtype_reason}",
            f"attention {self.attention or 'unchanged'}: {self.attention_reason}",
            f"overflow guard {'on' if self.guard else 'off'}: {self.guard_reason}",
        ]

    def __str__(self) -> str:
        return "\n".join([*self.lines(), *(f"warning: {text}" for text in self.warnings)])


class _Attention(NamedTuple):
    backend: str | None
    reason: str
    warning: str | None = None


def make_plan(model: Model, device: Device, engine: Engine, choices: Choices | None = None) -> Plan:
    """Raises ``QuantdockError`` where every way to run the model could give wrong numbers."""
    choices = choices or Choices()
    dtype, dtype_reason = _choose_dtype(model, device, engine, dtype_name(choices.dtype))
    attention = _choose_attention(model, device, engine, choices, dtype)
    guard, guard_reason = _choose_guard(model, dtype)
    warnings = (*engine.limits, *filter(None, [attention.warning]))
    return Plan(
        dtype, dtype_reason, attention.backend, attention.reason, guard, guard_reason, warnings
    )


def _choose_dtype(
    model: Model, device: Device, engine: Engine, asked: str | None
) -> tuple[str, str]:
    if asked is not None and asked not in DTYPES:
        raise QuantdockError(f"unknown dtype {asked!r}: choose auto, {', '.join(DTYPES)}")
    dtype, reason = (asked, "asked for") if asked else _default_dtype(model, engine)
    if dtype == "bfloat16" and device.lacks_bfloat16:
        dtype, reason = "float16", f"{device} has no bfloat16"
    guarded = engine.has_guard and model.family in GUARDED_FAMILIES
    if dtype != "float16" or model.family not in OVERFLOWING_FAMILIES or guarded:
        return dtype, reason

    danger = f"{model.family} can overflow float16, and {engine.name} has no guard for it"
    safe = ["float32"] if device.lacks_bfloat16 else ["bfloat16", "float32"]
    safe = [name for name in safe if name in engine.dtypes]
    if safe and not asked:
        return safe[0], danger
    ways_out = [f"pass --dtype {name}" for name in safe]
    if device.lacks_bfloat16:
        danger = f"{device} has no bfloat16, {danger}"
        ways_out.append("use a GPU of capability 8.0 or later")
    if model.family in GUARDED_FAMILIES:
        ways_out.append("serve it with vLLM")
    raise QuantdockError(f"{danger}: {', or '.join(ways_out)}")


def _default_dtype(model: Model, engine: Engine) -> tuple[str, str]:
    if engine.default_dtype:
        dtype = engine.default_dtype
    elif model.dtype == "float16" and model.family not in OVERFLOWING_FAMILIES:
        dtype = "float16"
    else:
        dtype = "bfloat16"
    return dtype, "from the config" if dtype == model.dtype else f"{engine.name}'s default"


def _choose_guard(model: Model, dtype: str) -> tuple[bool, str]:
    if model.family not in OVERFLOWING_FAMILIES:
        return False, f"{model.family or 'this model'} is not known to overflow float16"
    if dtype != "float16":
        return False, f"{dtype} has the range that {model.family} needs"
    return True, f"{model.family}'s residual stream can overflow float16, so it is scaled down"


def _choose_attention(
    model: Model, device: Device, engine: Engine, choices: Choices, dtype: str
) -> _Attention:
    if choices.backend:
        return _explicit_attention(model, device, engine, choices.backend, dtype)
    refusals = {
        backend.name: backend.refusal(model, device, dtype)
        if backend.applies_soft_cap or not model.soft_cap
        else "would ignore the cap"
        for backend in engine.backends
    }
    usable = [backend for backend in engine.backends if refusals[backend.name] is None]
    if not model.soft_cap:
        if usable and device.lacks_bfloat16 and device.capabilities[0] >= AMPERE:
            # An engine asks its first GPU, and would pick a backend that the old one cannot run.
            return _Attention(usable[0].name, f"runs on {device}", usable[0].warning)
        return _Attention(None, "the model has no soft cap")

    cap = f"the soft cap of {model.soft_cap:g}"
    if not engine.backends:
        return _Attention(None, f"{engine.name}'s attention on {device} applies {cap}")
    if not usable:
        listed = "; ".join(f"{name} {why}" for name, why in refusals.items())
        raise QuantdockError(
            f"{engine.name} has no attention on {device} that applies {cap} ({listed}): "
            "lift one of these limits, or use another GPU or engine"
        )
    ranked = sorted(engine.backends, key=lambda each: each.name != choices.preferred_backend)
    best = next(backend for backend in ranked if backend in usable)
    notes = [f"{each.name} {refusals[each.name]}" for each in ranked[: ranked.index(best)]]
    reason = "preferred, and " * (best.name == choices.preferred_backend) + f"applies {cap}"
    return _Attention(best.name, ", ".join([reason, *notes]), best.warning)


def _explicit_attention(
    model: Model, device: Device, engine: Engine, name: str, dtype: str
) -> _Attention:
    if not model.soft_cap or not engine.backends:
        return _Attention(name, "asked for")
    cap = f"the soft cap of {model.soft_cap:g}"
    backend = next((backend for backend in engine.backends if backend.name == name), None)
    way_out = "leave the attention backend unset to get one that does"
    if backend is None:
        raise QuantdockError(
            f"cannot tell whether attention backend {name} applies {cap}: {way_out}, "
            f"or set {SWITCH_VARIABLE}=0"
        )
    if not backend.applies_soft_cap:
        raise QuantdockError(f"attention backend {name} does not apply {cap}: {way_out}")
    warning = backend.warning
    if refusal := backend.refusal(model, device, dtype):
        warning = f"{name} {refusal}, so it may not start: {way_out}"
    return _Attention(name, f"asked for, and applies {cap}", warning)
