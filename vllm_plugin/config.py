"""The methods that vLLM knows us by. Each serves any packed checkpoint: the files decide."""

from __future__ import annotations

from typing import Any

import torch
from vllm.model_executor.layers.quantization import (
    QuantizationConfig,
    register_quantization_config,
)

from vllm_plugin import features
from vllm_plugin.patches import require_soft_cap
from vllm_plugin.routing import decision


class OmniQuantConfig(QuantizationConfig):
    """Holds nothing: which layers are packed, and how, shows when their tensors arrive."""

    name = "omniquant"
    rounds = False  # whether it asks for 8-bit activations

    def __init__(self) -> None:
        features.require(features.PACKED)
        super().__init__()

    def maybe_update_config(self, model_name: str, hf_config: Any = None, **options: Any) -> None:
        if hf_config is not None:
            require_soft_cap(hf_config)

    def get_name(self) -> str:
        return self.name

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 60

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> OmniQuantConfig:
        return cls()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return decision.by_label(hf_quant_cfg, user_quant)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.fused_moe import GateLinear, RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        from vllm_plugin.layers.experts import QuantMoEMethod
        from vllm_plugin.layers.linear import QuantLinearMethod

        if isinstance(layer, GateLinear):  # small, and it has fast paths for dense weights only
            return UnquantizedLinearMethod()
        if isinstance(layer, LinearBase):
            return QuantLinearMethod(rounds=self.rounds)
        if isinstance(layer, RoutedExperts):
            return QuantMoEMethod(layer.moe_config, rounds=self.rounds)
        return None


class RotorQuantConfig(OmniQuantConfig):
    name = "rotorquant"


class AwqIpexConfig(OmniQuantConfig):
    name = "awq-ipex"


class QuantdockConfig(OmniQuantConfig):
    name = "quantdock"


class EightBitConfig(OmniQuantConfig):
    name, rounds = "quantdock-8bit", True


def register_methods() -> None:
    for config in QuantdockConfig, EightBitConfig, OmniQuantConfig, RotorQuantConfig, AwqIpexConfig:
        register_quantization_config(config.name)(config)
    register_quantization_config("awq_ipex")(AwqIpexConfig)
