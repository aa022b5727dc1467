"""Which dtype, attention backend and overflow guard a model gets on a device, and why.

Nothing here imports torch or an engine, so a plan can be made for any GPU from any machine.
"""

from quantdock.hosting.plan.decide import SWITCH_VARIABLE, Plan, enabled, make_plan
from quantdock.hosting.plan.facts import Backend, Choices, Device, Engine, Model

__all__ = [
    "SWITCH_VARIABLE",
    "Backend",
    "Choices",
    "Device",
    "Engine",
    "Model",
    "Plan",
    "enabled",
    "make_plan",
]
