"""What `vllm serve` must be told, to serve a model in one way."""

import json
import math

from quantdock.cache import CACHE_BITS
from quantdock.fit.source import Source
from quantdock.fit.ways import Way

_USUAL_SHARE = 0.92  # of a card, which vLLM wants to find free whatever it goes on to take


def serving_flags(source: Source, way: Way) -> list[str]:
    parts, machine, setup = way.parts, way.parts.machine, way.parts.setup
    is_crowded = machine.memory < (_USUAL_SHARE + 0.02) * machine.card_memory
    share = is_crowded and math.floor(90 * sum(way.memory.values()) / machine.card_memory) / 100
    experts = way.expert_memory and {"expert_memory": f"{way.expert_memory // 10**6}MB"}
    flags = {
        "--quantization": (source.is_packed or way.rounding.bits) and "quantdock",
        "--dtype": not (machine.is_gpu or source.is_16_bit) and "bfloat16",  # as a GPU would
        "--max-model-len": parts.load.context,
        "--max-num-seqs": parts.load.users,
        "--max-num-batched-tokens": parts.step_tokens,
        "--kv-cache-dtype": {bits: name for name, bits in CACHE_BITS.items()}.get(setup.cache_bits),
        "--kv-cache-memory-bytes": f"{parts.cache // 10**6}m",
        "--gpu-memory-utilization": is_crowded and max(0.01, share),
        "--tensor-parallel-size": setup.tensor_ranks > 1 and setup.tensor_ranks,
        "--pipeline-parallel-size": setup.stages > 1 and setup.stages,
        "--additional-config": experts and json.dumps(experts),
    }
    words = [word for flag, value in flags.items() if value for word in (flag, str(value))]
    return words + ["--language-model-only"] * source.has_towers
