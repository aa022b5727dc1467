"""Fixed samples of prose, code and chat, to score any model on. No weight is ever fitted to them.

A large language model wrote them for this package, so no model has met them in training. Their
people and places are invented.
"""

from pathlib import Path

from quantdock.quantize.data.text import TextSource

KINDS = "prose", "code", "chat"


def standard_texts() -> dict[str, TextSource]:
    return {kind: TextSource(Path(__file__).with_name(f"{kind}.txt")) for kind in KINDS}
