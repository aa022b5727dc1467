"""A recipe from a YAML file and the command line, with errors that name the line or the flag."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from quantdock.checkpoint.store.files import read_text
from quantdock.errors import QuantdockError
from quantdock.quantize.recipe import UNUSED, Override, Recipe

_SHIPPED = Path(__file__).parent / "recipes"


def load_recipe(path: Path | None = None, **overrides: Any) -> Recipe:
    """Overrides that are not None win over the file."""
    path = path and _find(path)
    stated, lines = ({}, {}) if path is None else _read_yaml(path)
    given = {key: value for key, value in overrides.items() if value is not None}

    for own, source in (given, "--size and --bits are"), (stated, f"{path}: size and bits are"):
        if {"size", "bits"} <= own.keys():
            raise QuantdockError(f"{source} two ways to say how large the model is: keep one")
    if given.keys() & {"size", "bits"}:
        stated = {key: value for key, value in stated.items() if key not in ("size", "bits")}

    def place(key: str) -> str:
        if key in given:
            return f"--{key.replace('_', '-')}"
        line = lines.get(key) or lines.get(key.rpartition(".")[0])
        return f"{path}, line {line}: {key}" if line else f"{path}: {key}"

    try:
        recipe = Recipe.model_validate(stated | given)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            known = ", ".join((Override if "." in key else Recipe).model_fields)
            raise QuantdockError(f"{place(key)} is no setting; known: {known}") from None
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise QuantdockError(f"{place(key)} is {problem['input']!r}: {reason}") from None
    # A file may be reused with another --method, but a flag that did nothing would mislead.
    checked = given if "method" in given else stated | given
    if unused := sorted(UNUSED[recipe.method] & checked.keys()):
        raise QuantdockError(
            f"{place(unused[0])} has no effect on method {recipe.method}: remove it"
        )
    return recipe


def _find(path: Path) -> Path:
    """A file, or else the name of a recipe that comes with the package."""
    shipped = {each.stem: each for each in sorted(_SHIPPED.glob("*.yaml"))}
    if (path := path.expanduser()).exists() and not path.is_dir():
        return path
    if (name := str(path).lower().removesuffix(".yaml")) not in shipped:
        raise QuantdockError(f"{path}: no such file, and no recipe of {', '.join(shipped)}")
    return shipped[name]


def _read_yaml(path: Path) -> tuple[dict[str, Any], dict[str, int]]:
    """The settings, and the line of each."""
    text = read_text(path)
    try:
        values, root = yaml.safe_load(text), yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        reason = getattr(error, "problem", None) or " ".join(str(error).split())
        raise QuantdockError(f"{place} is not valid YAML: {reason}") from None
    if not isinstance(values, dict | None):
        raise QuantdockError(f"{path} must hold settings such as `bits: 4`, one a line")
    lines: dict[str, int] = {}
    for key, line in _keys(root):
        if key in lines:
            raise QuantdockError(
                f"{path}, line {line}: {key} is already set on line {lines[key]}; keep one"
            )
        lines[key] = line
    return {str(key): value for key, value in (values or {}).items() if value is not None}, lines


def _keys(node: yaml.Node | None, above: tuple[str, ...] = ()) -> Iterator[tuple[str, int]]:
    """Dotted, as pydantic names them, and no deeper than an override's own."""
    if not isinstance(node, yaml.CollectionNode) or len(above) > 2:
        return
    for number, entry in enumerate(node.value):
        key, child = entry if isinstance(node, yaml.MappingNode) else (entry, entry)
        names = (*above, str(number if key is child else key.value))
        yield ".".join(names), key.start_mark.line + 1
        yield from _keys(child, names)
