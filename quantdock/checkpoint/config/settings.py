"""The many ways in which one quantization setting gets written down."""

import re
from collections.abc import Mapping
from enum import Enum
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, PositiveInt, ValidationError

from quantdock.errors import QuantdockError

MAX_RULES = 250_000  # the largest mixtures of experts have about 100,000 layers
MAX_PATTERN_LENGTH = 10_000

QUANT_METHODS = {
    **dict.fromkeys(["gptq", "gptq_v2", "gptq_marlin", "omniquant"], "gptq"),
    **dict.fromkeys(["awq", "awq_ipex", "awq_marlin"], "awq"),
    "marlin": "marlin",
    "rotorquant": "rotorquant",
}
_SYNONYMS = {
    "method": "quant_method",
    "w_bit": "bits",
    "wbits": "bits",
    "q_group_size": "group_size",
    "groupsize": "group_size",
    "act_order": "desc_act",
    "checkpoint_format": "layout",
    "format": "layout",
}
# They say how a file was made, which kernel its maker liked, or what its tensors show anyway.
_HARMLESS = re.compile(
    r"""
    # AutoGPTQ, Optimum and Transformers
    damp_percent | true_sequential | static_groups | model_name_or_path | model_file_base_name
    | tokenizer | dataset | batch_size | pad_token_id | model_seqlen | max_input_length
    | block_name_to_quantize | module_name_preceding_first_block | cache_block_outputs
    | use_cuda_fp16 | (use|disable)_exllama(_?v2)? | exllama_config | use_triton
    # AutoAWQ
    | do_fuse | fuse_max_seq_len | modules_to_fuse
    # GPTQModel
    | pack_(dtype|impl) | damp_auto_increment | act_group_aware | hyb_act | mse | gptaq | foem
    | v2(_alpha|_memory_device)? | hessian | fallback | failsafe | parallel_packing | device
    | offload_to_disk(_path)? | mock_quantization
    # AutoRound's training, in a file exported as GPTQ or AWQ
    | autoround_version | provider | iters | lr | minmax_lr | n_?samples | seqlen | amp | seed
    | train_bs | gradient_accumulate_steps | low_gpu_mem_usage | scale_dtype | quant_block_list
    | to_quant_block_names | enable_(minmax_tuning|norm_bias_tuning|quanted_input)
    | use_quant_input
    """,
    re.VERBOSE,
)


class UnsupportedFormat(QuantdockError):
    """The config names a method or layout that is not ours, and that an engine may know itself."""


class MisreadFormat(QuantdockError):
    """A setting that we cannot apply and that engines ignore, so the file must not go to them."""


def is_harmless(key: str) -> bool:
    return _HARMLESS.fullmatch(key) is not None


def as_word(value: Any) -> Any:
    if isinstance(value, Enum):  # Transformers' config objects
        value = value.value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).strip().lower().replace("-", "_") if isinstance(value, str | int) else value


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _group_size(value: int) -> int:
    if value != -1 and not 0 < value < 1 << 31:
        raise ValueError("expected a positive size, or -1 for one group per row")
    return value


def _flattened(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return [value]
    return [name for entry in value for name in _flattened(entry)]


Word = Annotated[str, BeforeValidator(as_word)]
Number = Annotated[int, BeforeValidator(_not_a_flag)]
GroupSize = Annotated[Number, AfterValidator(_group_size)]
Flag = Annotated[bool, BeforeValidator(as_word)]
Names = Annotated[tuple[str, ...], BeforeValidator(_flattened)]
Patterns = Annotated[
    dict[Annotated[str, Field(max_length=MAX_PATTERN_LENGTH)], Any], Field(max_length=MAX_RULES)
]


class Settings(BaseModel):
    """One file's settings under one name each."""

    quant_method: Word | None = None
    layout: Word | None = None
    version: Word | None = None
    backend: Word | None = None
    is_marlin_format: Flag | None = None
    bits: Number | None = None
    group_size: GroupSize | None = None
    sym: Flag | None = None
    desc_act: Flag | None = None
    lm_head: Flag | None = None
    dynamic: Patterns | None = None
    modules_to_not_convert: Names | None = None
    modules_in_block_to_quantize: Names | None = None
    rotation: Word | None = None
    model_id: str | None = None
    meta: Any = None
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    adapter: Any = None
    activation: Any = None
    unknown: tuple[str, ...] = ()  # the keys that are neither above nor known to be harmless

    @property
    def by_gptqmodel(self) -> bool:
        """Whether GPTQModel 0.9 or later wrote the file, and not only read or converted it."""
        writers = self.meta.get("quantizer") if isinstance(self.meta, dict) else None
        versions = re.findall(r"gptqmodel:(\d{1,4})\.(\d{1,4})", str(writers), re.IGNORECASE)
        return any((int(major), int(minor)) >= (0, 9) for major, minor in versions)


def read_settings(config: Any, origin: str) -> Settings:
    if not isinstance(config, Mapping):
        raise QuantdockError(f"{origin}: expected an object of settings, found {config!r:.60}")
    entries = [
        (as_word(key), key, value) for key, value in config.items() if value not in (None, "")
    ]
    _refuse_foreign_method(entries, origin)
    values: dict[str, Any] = {}
    spelled: dict[str, Any] = {}
    unknown = []
    for word, key, value in entries:
        name = "sym" if word == "zero_point" else _SYNONYMS.get(word, word)
        if name not in Settings.model_fields or name == "unknown":
            unknown += [] if is_harmless(str(word)) else [str(key)]
            continue
        try:
            parsed = getattr(Settings.model_validate({name: value}), name)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise QuantdockError(f"{origin}: {key} is {value!r:.60}: {reason}") from None
        parsed = not parsed if word == "zero_point" else parsed
        # GPTQModel writes AWQ's zero_point beside a sym that it did not use; the tensors decide.
        if values.setdefault(name, parsed) != parsed and name != "sym":
            raise QuantdockError(
                f"{origin}: {spelled[name]} and {key} disagree ({values[name]!r} and {parsed!r})"
            )
        spelled[name] = key
    return Settings.model_construct(**values, unknown=tuple(unknown))


def _refuse_foreign_method(entries: list[tuple[str, Any, Any]], origin: str) -> None:
    """Before any other key is judged: other methods give the same keys other meanings."""
    for word, _, value in entries:
        if word in ("quant_method", "method") and str(as_word(value)) not in (*QUANT_METHODS, ""):
            raise UnsupportedFormat(
                f"{origin}: quant_method {value!r:.60} is not supported; "
                "quantdock reads gptq, omniquant, awq, marlin, rotorquant, compressed-tensors, "
                "auto-round, fp8 and exl3"
            )
