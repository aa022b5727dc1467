"""What `quantize --dry-run` can say of a model whose weights are not here."""

import bisect
import os

from quantdock.checkpoint.store import gguf
from quantdock.checkpoint.store.files import locate, read_json
from quantdock.errors import QuantdockError
from quantdock.fit.source import DENSE, Source
from quantdock.memory import size_text

_AVERAGES = [hundredths / 100 for hundredths in range(200, 801)]


def has_weights(name: str, revision: str | None) -> bool:
    """All of them, on this machine."""
    if gguf.is_gguf(name := os.path.expanduser(name)):
        try:
            return os.path.exists(name) or bool(locate(name, revision, local_files_only=True))
        except QuantdockError:
            return False
    folder = locate(name, revision, weights=False)
    for index in sorted(folder.glob("*.index.json")) if not os.path.isdir(name) else ():
        files = read_json(index).get("weight_map")
        if isinstance(files, dict):
            return all((folder / str(file)).exists() for file in set(files.values()))
    return any(path.suffix in (".safetensors", ".bin", ".pt") for path in folder.iterdir())


def estimate(
    source: Source,
    bits: float,
    size: int | None,
    group_size: int,
    is_rotated: bool,
    table_bits: tuple[int | None, int | None],
) -> list[str]:
    """``size`` takes the place of ``bits``. ``table_bits`` are the head's and the embedding's."""
    shape = source.shape
    group = group_size if group_size > 0 else shape.hidden
    tables = [next(filter(None, table_bits), None)] if shape.is_tied else table_bits
    is_mixed = size is not None or bits not in (2, 3, 4, 8)

    def file_bytes(average: float) -> int:
        def stored(width: float | None) -> float:
            return width + (16 if is_rotated else 16 + width) / group if width else DENSE

        total = (shape.layer_weights + shape.expert_weights) * stored(average)
        total += sum(shape.table_weights * stored(t or average * is_mixed) for t in tables)
        return round(total / 8) + 2 * shape.small_weights

    if size is not None:
        if not (count := bisect.bisect(_AVERAGES, size, key=file_bytes)):
            raise QuantdockError(
                f"no mix of widths fits in {size:,} bytes: the smallest possible size is about "
                f"{size_text(file_bytes(_AVERAGES[0]))}"
            )
        bits = _AVERAGES[count - 1]
    towers = ", without its towers for images or sound" * source.has_towers
    return [
        f"Plan: about {size_text(file_bytes(bits))}{towers}, with {bits:.2f} bits for each code "
        "on average",
        "This is from the config alone. Once the weights are here (`hf download`), a dry run gives "
        "each layer's width.",
    ]
