"""A Transformers model that attends as it would over a low-bit KV cache, to see what that costs."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, eager_mask

from quantdock.cache import reference
from quantdock.cache.calibration import Observations, samples
from quantdock.cache.layout import RowLayout
from quantdock.cache.maps import CacheMaps
from quantdock.cache.rows import COPY_BITS, round_trip
from quantdock.errors import QuantdockError

_NAME = "quantdock_low_bit_cache"


class LowBitCache:
    """Calibrates as a server does. Inside ``with``, each token reads the cache as in decoding."""

    def __init__(self, model: Any, tokenizer: Any, bits: int) -> None:
        self.model, self.bits = model, bits
        self._seen: dict[nn.Module, Observations] = {}
        self._maps: dict[nn.Module, CacheMaps] = {}
        config = model.config.get_text_config()
        if getattr(config, "kv_lora_rank", None):
            raise QuantdockError("a RotorQuant KV cache does not work with latent attention (MLA)")
        takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        with self, torch.no_grad():
            for tokens, offset in samples(tokenizer, config):
                ids = torch.tensor([tokens], device=model.device)
                positions = torch.arange(len(tokens), device=model.device)[None]
                moved = (
                    {"position_ids": positions + offset * (positions > 0)}
                    if takes_positions
                    else {}
                )
                model(ids, attention_mask=torch.ones_like(ids), use_cache=False, **moved)
        if not self._seen:
            raise QuantdockError(
                f"{type(model).__name__} has no attention that Transformers lets us replace, "
                "so its KV cache cannot be scored"
            )
        names = {module: name for name, module in model.named_modules()}
        for module, seen in self._seen.items():
            width = RowLayout.of(bits, seen.queries.mean.shape[1]).width
            self._maps[module] = seen.fit(width, names[module])

    def __enter__(self) -> None:
        AttentionInterface.register(_NAME, self._attend)
        ALL_MASK_ATTENTION_FUNCTIONS.register(_NAME, eager_mask)
        config = self.model.config.get_text_config()
        self._usual, config._attn_implementation = config._attn_implementation, _NAME

    def __exit__(self, *_: object) -> None:
        self.model.config.get_text_config()._attn_implementation = self._usual

    def _attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        [queries], [keys], [values] = query, key, value
        scoring = reference.Scoring(scaling or query.shape[-1] ** -0.5, softcap or 0, sinks=s_aux)
        seen = None if attention_mask is None else attention_mask[0, 0] == 0
        cached, recent = (keys, values), None
        if module in self._maps:
            key_map, value_map = (each.to(keys.device) for each in self._maps[module])
            cached, recent = (
                (round_trip(keys, key_map, bits), round_trip(values, value_map, bits))
                for bits in (self.bits, COPY_BITS)
            )
        else:
            if module not in self._seen:
                self._seen[module] = Observations(len(keys), keys.shape[-1])
            observed = self._seen[module]
            observed.add_rows(keys, values, opens_text=True)
            observed.add_queries(queries)
        output = reference.attend(queries, cached, scoring, recent, seen)
        return output.transpose(0, 1)[None].to(query.dtype), None
