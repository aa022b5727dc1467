"""The model card. It is written from the finished folder, so that it describes no other."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData

from quantdock.checkpoint.formats import FORMATS
from quantdock.checkpoint.read.overview import Sizes, refusals_of_engines_alone
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.store.files import read_text
from quantdock.checkpoint.write.model_files import CARD
from quantdock.checkpoint.write.privacy import REMOVED, without_paths
from quantdock.errors import first_line, warn
from quantdock.memory import size_text

_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
_METHODS = {
    "omniquant": "OmniQuant",
    "rotorquant": "RotorQuant",
    "awq": "AWQ",
    "rtn": "round-to-nearest",
}
_FIGURES = {
    "tokens": ("Tokens", ",.0f"),
    "kl_divergence": ("KL divergence", ".4f"),
    "top1_agreement": ("Same likeliest token", ".1%"),
    "baseline_perplexity": ("Perplexity before", ".2f"),
    "perplexity": ("Perplexity after", ".2f"),
}
_ADDRESS = "--host 127.0.0.1 --port 8000"


@dataclass(frozen=True)
class Origin:
    """Where a model came from."""

    folder: Path
    hub_name: str | None
    meta: Mapping[str, Any]  # what `quantdock quantize` recorded, if it made the weights
    converted_from: str | None = None  # the format that the source was in


def hub_name_of(source: str | Path) -> str | None:
    return None if Path(source).expanduser().exists() else str(source).partition(":")[0]


def model_card(model: Checkpoint, origin: Origin, repo_id: str | None = None) -> str:
    data = _card_data(model, origin)
    origin = replace(origin, meta=without_paths(dict(origin.meta)))
    name = repo_id or data.base_model  # never a local folder's, which may be its owner's
    sections = [
        f"# {_code(name) if name else 'A model'}, {_title(model, origin)}",
        *_summary(model, origin),
        *_use(model, origin, repo_id),
        *_engines(model),
        *_quality(origin),
        *_recipe(origin),
    ]
    return str(ModelCard(f"---\n{data.to_yaml()}\n---\n\n" + "\n\n".join(sections) + "\n"))


def _code(text: object) -> str:
    """So that a name from the user stays text, also in a table."""
    plain = " ".join(str(text).split()).replace("|", "\\|")
    ticks = "`" * (1 + max(map(len, re.findall("`+", plain)), default=0))
    return f"{ticks} {plain} {ticks}" if "`" in plain else f"`{plain}`"


def _fenced(language: str, text: str) -> str:
    ticks = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{ticks}{language}\n{text.rstrip()}\n{ticks}"


def _stated(folder: Path) -> dict[str, Any]:
    path = folder / CARD
    try:
        text = read_text(path) if path.is_file() else ""
        has_header = re.match(r"\s*---\n.*?\n---[ \t]*(\n|$)", text, re.DOTALL)
        return ModelCard(text, ignore_metadata_errors=True).data.to_dict() if has_header else {}
    except (ValueError, TypeError, yaml.YAMLError) as error:
        warn(
            f"{path} has a header that cannot be read ({first_line(error)}): "
            "copy its licence into the new card yourself"
        )
        return {}


def _method(origin: Origin) -> str | None:
    method = origin.meta.get("method")
    return method if isinstance(method, str) and method in _METHODS else None


def _card_data(model: Checkpoint, origin: Origin) -> ModelCardData:
    stated = _stated(origin.folder)
    kept = {key: stated[key] for key in _INHERITED if key in stated}
    # A fine-tune's card names what it was tuned from, which is not what was quantized.
    inherits = origin.converted_from and stated.get("base_model_relation") == "quantized"
    if base := (inherits and stated.get("base_model")) or origin.hub_name:
        kept["base_model"] = base
        kept |= {"base_model_relation": "quantized"} if model.spec else {}
    kept = {key: value for key, value in without_paths(kept).items() if value != REMOVED}
    tags = [_method(origin), model.spec.format, f"{model.spec.bits}-bit"] if model.spec else []
    return ModelCardData(tags=["quantdock", *filter(None, tags)], **kept)


def _title(model: Checkpoint, origin: Origin) -> str:
    if model.spec is None:
        return "decoded to dense weights"
    widths = "/".join(map(str, sorted({layer.bits for layer in model.layers.values()})))
    return f"{widths}-bit {_METHODS.get(_method(origin) or '', FORMATS[model.spec.format].title)}"


def _summary(model: Checkpoint, origin: Origin) -> Iterator[str]:
    if damage := origin.meta.get("damage"):
        yield f"**Rounding damaged this model:** {_code(damage)}"
    made = f"Converted from {origin.converted_from}" if origin.converted_from else "Quantized"
    if "distillation" in origin.meta and not (origin.converted_from or _method(origin)):
        made = "Quantized by another tool, and distilled"
    yield f"{made} by quantdock {version('quantdock')}. The original model's licence applies."
    sizes = Sizes.of(model)
    size = size_text(sizes.total_bytes)
    if model.spec:
        size += f", with {sizes.bits_per_weight:.2f} bits per weight in the quantized layers"
    facts = [f"Format: {model.describe()}", f"Size: {size}"]
    if precision := origin.meta.get("source_precision"):
        facts.append(f"Precision of the original: {_code(precision)}")
    yield "\n".join(f"- {fact}" for fact in facts)


def _use(model: Checkpoint, origin: Origin, repo_id: str | None) -> Iterator[str]:
    name = repo_id or "."
    yield "## Use"
    recipe = origin.meta.get("recipe")
    is_stock = isinstance(recipe, dict) and recipe.get("target") == "vllm"
    is_stock = is_stock and not origin.converted_from
    install = (
        "Install quantdock from a clone of its source, as its README says: a package of that name "
        "on PyPI is not ours. Then serve the model"
    )
    first = "vLLM needs no plugin for it. Serve the model" if is_stock else install
    yield first + (":" if repo_id else " from this folder:")
    yield _fenced("sh", f"vllm serve {shlex.quote(name)} {_ADDRESS}")
    classes = str(model.config.get("architectures", "CausalLM"))
    if not re.search("CausalLM|LMHead|Generation", classes):
        return
    route, request = "completions", {"prompt": "The capital of France is"}
    if _has_chat_template(model.folder):
        message: Any = [{"role": "user", "content": "What is the capital of France?"}]
        route, request = "chat/completions", {"messages": message}
    body = json.dumps({"model": name, **request, "max_tokens": 40})
    url, header = f"http://127.0.0.1:8000/v1/{route}", "Content-Type: application/json"
    yield "Then ask it something:"
    yield _fenced("sh", shlex.join(["curl", url, "-H", header, "-d", body]))
    if not is_stock:
        yield "Or try it with no server:"
        yield _fenced("sh", shlex.join(["quantdock", "chat", name, "--prompt", "Hello"]))


def _has_chat_template(folder: Path) -> bool:
    config = folder / "tokenizer_config.json"
    in_config = config.is_file() and re.search(r'"chat_template":\s*["\[]', read_text(config))
    return bool(in_config) or any(folder.glob("chat_template.*"))


def _engines(model: Checkpoint) -> Iterator[str]:
    rows = []
    for engine, reason in refusals_of_engines_alone(model).items():
        reason = reason and reason.replace(str(model.folder), "the folder")
        rows.append(f"| {engine} | Yes | {f'No: {_code(reason)}' if reason else 'Yes'} |")
    if rows:
        yield "## Engines"
        yield "Where an engine supports the original model, it reads these weights as follows."
        yield "\n".join(["| Engine | With quantdock | Without it |", "|---|---|---|", *rows])


def _quality(origin: Origin) -> Iterator[str]:
    figures = origin.meta.get("quality")
    rows = [
        [_code(text), *(format(each[key], style) for key, (_, style) in _FIGURES.items())]
        for text, each in (figures.items() if isinstance(figures, dict) else ())
        if isinstance(each, dict) and all(isinstance(each.get(k), int | float) for k in _FIGURES)
    ]
    if rows:
        yield "## Quality"
        when = "before the conversion, " * bool(origin.converted_from)
        yield " ".join(
            [
                f"Measured against the original model, {when}on text that calibration did not use.",
                *_texts_seen(origin.meta),
            ]
        )
        header = ["Text", *(title for title, _ in _FIGURES.values())]
        table = [header, ["---"] * len(header), *rows]
        yield "\n".join(f"| {' | '.join(row)} |" for row in table)


def _texts_seen(meta: Mapping[str, Any]) -> Iterator[str]:
    if calibration := meta.get("calibration"):
        yield f"Calibration saw {_code(calibration)}."
    done = meta.get("distillation")
    if isinstance(done, dict) and isinstance(tokens := done.get("tokens"), int):
        yield f"It was distilled on {tokens:,} tokens of {_code(done.get('text'))}."


def _recipe(origin: Origin) -> Iterator[str]:
    if not isinstance(recipe := origin.meta.get("recipe"), dict):
        return
    yield "## Recipe"
    if calibration := origin.meta.get("calibration"):
        yield f"Calibration: {_code(calibration)}."
    yield "To quantize the original again, save this and pass it to `quantdock quantize --recipe`."
    yield _fenced("yaml", yaml.safe_dump(recipe, sort_keys=False))
