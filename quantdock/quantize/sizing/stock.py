"""What each engine loads without quantdock, as far as a recipe alone decides it."""

from dataclasses import dataclass

from quantdock.errors import QuantdockError
from quantdock.quantize.recipe import NATIVE_WIDTHS, Recipe

GROUP_SIZES = 128, 64, 32  # that their fast kernels take, besides whole rows


@dataclass(frozen=True)
class Stock:
    title: str
    widths: tuple[int, ...] = NATIVE_WIDTHS
    symmetric_widths: tuple[int, ...] = ()  # that it takes only without zero points
    symmetric_expert_widths: tuple[int, ...] = NATIVE_WIDTHS  # likewise, in experts
    fewest_expert_groups: int = 1  # along any of their inputs
    mixes: bool = False  # whether layers may differ in width and group
    dense_experts: bool = False  # whether a block's experts may stay dense,
    dense_layers: bool = True  # and its other layers
    packs_heads_of: tuple[str, ...] = ()  # each model's class decides that for itself

    def needs_symmetry(self, bits: float, has_experts: bool) -> bool:
        return bits in (self.symmetric_expert_widths if has_experts else self.symmetric_widths)

    def refusal(self, reason: str, cure: str = "leave out --target") -> QuantdockError:
        return QuantdockError(f"{self.title} without quantdock {reason}: {cure}")


_ENGINES = {
    "vllm": Stock(
        "vLLM",
        symmetric_expert_widths=(8,),
        fewest_expert_groups=2,  # with one, its Marlin kernel gives wrong numbers
        mixes=True,
        dense_experts=True,
        packs_heads_of=("llama", "mistral", "mixtral", "phi3", "qwen2", "qwen3", "qwen3_moe"),
    ),
    "transformers": Stock("Transformers"),
    "tgi": Stock("TGI", widths=(4, 8), symmetric_widths=(8,), dense_layers=False),
}


def stock_of(recipe: Recipe) -> Stock | None:
    return _ENGINES[recipe.target] if recipe.target else None


def measures_widths(recipe: Recipe) -> bool:
    """One width for all layers follows from the size alone."""
    stock = stock_of(recipe)
    return recipe.has_budget and (stock is None or stock.mixes)


def check_settings(recipe: Recipe, replays: bool) -> None:
    if not (stock := stock_of(recipe)):
        return
    if replays:
        raise QuantdockError("--replay keeps upstream's settings: drop --target, and convert later")
    if recipe.method == "rotorquant":
        raise stock.refusal("cannot read RotorQuant", "use --method omniquant")
    if recipe.embedding_bits:
        raise stock.refusal("needs a dense embedding", "drop --embedding-bits")
    is_mixed = recipe.size is None and recipe.has_budget
    if not stock.mixes and (is_mixed or any(o.bits or o.group_size for o in recipe.layers)):
        raise stock.refusal("takes one width and group for all layers", "give --bits or --size")
    if not recipe.has_budget and recipe.bits not in stock.widths:
        widths = " or ".join(map(str, stock.widths))
        raise stock.refusal(f"has no kernel for {recipe.bits} bits", f"give --bits {widths}")
    for size in recipe.group_size, *(override.group_size for override in recipe.layers):
        if size not in (*GROUP_SIZES, -1, None):
            raise stock.refusal(f"has no fast kernel for groups of {size}", "give 32, 64 or 128")
