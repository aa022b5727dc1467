"""One object of a config as people write it: in any letter case, and spread over several files."""

import re
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from quantdock.checkpoint.config.rules import is_sorted
from quantdock.errors import MisreadFormat, QuantdockError, warn

Configs = Mapping[str, Any]  # each file's quantization config, by where it was found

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
# A transform of a layer's inputs may need no tensor, so nothing but its setting would show it.
_TRANSFORM = re.compile(r"rotat|hadamard|spinquant|quarot|transform(?!er)")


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


class Section(BaseModel):
    """Keys that it does not know are kept, for ``report_unknown``."""

    model_config = ConfigDict(extra="allow")
    synonyms: ClassVar[Mapping[str, str]] = {}
    harmless: ClassVar[frozenset[str]] = frozenset()
    advisory: ClassVar[frozenset[str]] = frozenset()  # files may differ on these: the first counts

    quant_method: Word | None = None

    @classmethod
    def read(cls, configs: Configs) -> Self:
        merged = cls._merged(configs)
        try:
            return cls.model_validate({name: value for name, (_, value, _) in merged.items()})
        except ValidationError as errors:
            error = errors.errors()[0]
            name, *below = map(str, error["loc"])
            key, _, origin = merged.get(name, (name, None, " and ".join(configs)))
            found = "missing" if error["type"] == "missing" else f"{error['input']!r:.60}"
            reason = error["msg"].removeprefix("Value error, ")
            raise QuantdockError(
                f"{origin}: {'.'.join([key, *below])} is {found}: {reason}"
            ) from None

    @classmethod
    def meaning(cls, name: str, value: Any) -> Any:
        """Equal for the spellings of one value."""
        field = cls.model_fields[name]
        try:
            return TypeAdapter(field.rebuild_annotation()).validate_python(value)
        except ValidationError:
            return as_word(value)

    def unknown(self) -> Iterator[tuple[str, Any]]:
        """Here and in the sections below."""
        for key, value in (self.model_extra or {}).items():
            if key not in self.harmless and not _HARMLESS.fullmatch(key):
                yield key, value
        for value in vars(self).values():
            for each in value.values() if isinstance(value, dict) else [value]:
                if isinstance(each, Section):
                    yield from each.unknown()

    @model_validator(mode="before")
    @classmethod
    def _under_one_spelling(cls, stated: Any) -> Any:
        if not isinstance(stated, Mapping):
            return stated
        return {name: value for name, (_, value, _) in cls._merged({"it": stated}).items()}

    @classmethod
    def _merged(cls, configs: Configs) -> dict[str, tuple[str, Any, str]]:
        """The files complete each other, and must agree. Gives each key, value and origin."""
        merged: dict[str, tuple[str, Any, str]] = {}
        for origin, config in configs.items():
            if not isinstance(config, Mapping):
                raise QuantdockError(
                    f"{origin}: expected an object of settings, found {config!r:.60}"
                )
            for key, value in ((str(k), v) for k, v in config.items() if v not in (None, "")):
                name = cls.synonyms.get(word := as_word(key), word)
                first_key, first, first_origin = merged.setdefault(name, (key, value, origin))
                if not cls._agree(name, first, value):
                    raise QuantdockError(
                        f"{first_origin} says {first_key} is {first!r:.60}, but {origin} says "
                        f"{key} is {value!r:.60}: correct or remove the wrong one"
                    )
                if isinstance(first, Mapping) and first == value and is_sorted(first):
                    merged[name] = key, value, origin  # a side file keeps its maker's order
        return merged

    @classmethod
    def _agree(cls, name: str, first: Any, second: Any) -> bool:
        if first is second or first == second:
            return True
        if name in cls.advisory or name not in cls.model_fields:
            return True
        return bool(cls.meaning(name, first) == cls.meaning(name, second))


def report_unknown(sections: Iterable[Section], origin: str) -> None:
    unknown = [entry for section in sections for entry in section.unknown()]
    for key, value in unknown:
        if _TRANSFORM.search(key) and value and as_word(value) not in ("false", "none"):
            raise MisreadFormat(
                f"{origin}: {key} names a transform that quantdock does not know: run the model "
                "with the tool that made it, or remove the setting if the weights include it"
            )
    if keys := dict(unknown):
        warn(
            f"{origin}: quantdock does not know {', '.join(map(repr, keys))}, and reads the "
            "weights without it: check the model with `quantdock eval`"
        )
