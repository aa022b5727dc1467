"""``ORG/REPO:QUANT``: choosing one model among a repository's files, and fetching only that."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub

from quantdock.checkpoint.store.gguf.header import PART, Contents, Parser
from quantdock.errors import QuantdockError, first_line, naming

_NOT_MODELS = re.compile(r"mmproj|(^|/)(mtp-|imatrix)|imatrix\.gguf$", re.IGNORECASE)
_QUANT = re.compile(r"(UD-)?((I|T)?Q\d|B?F\d\d|[MN][XV]FP4)\w*(?=\.gguf$)", re.IGNORECASE)


def download(repo: str, quant: str, revision: str | None, **hub: Any) -> Path:
    """The first part. ``hub`` is ``cache_dir`` and its kin."""
    with _asking(repo, quant):
        names = choose(_listing(repo, revision, hub), quant, repo)
        paths = [huggingface_hub.hf_hub_download(repo, n, revision=revision, **hub) for n in names]
    return Path(paths[0])


def read_headers(repo: str, quant: str, revision: str | None) -> Contents:
    """Of all the parts, fetching little more than their headers."""

    def read(name: str) -> Contents:
        cached = huggingface_hub.try_to_load_from_cache(repo, name, revision=revision)
        options: dict[str, Any] = {"revision": revision, "block_size": 4 << 20}
        remote = partial(huggingface_hub.HfFileSystem().open, f"{repo}/{name}", **options)
        with open(cached, "rb") if isinstance(cached, str) else remote() as file, naming(name):
            return Parser(file, Path(name)).contents()

    with _asking(repo, quant), ThreadPoolExecutor(8) as pool:
        parts = list(pool.map(read, choose(_listing(repo, revision, {}), quant, repo)))
    return replace(parts[0], tensors={n: t for part in parts for n, t in part.tensors.items()})


@contextmanager
def _asking(repo: str, quant: str) -> Iterator[None]:
    try:
        yield
    except QuantdockError:
        raise
    except Exception as error:  # the hub client raises its HTTP library's errors too
        raise QuantdockError(f"the hub did not give {repo}:{quant}: {first_line(error)}") from error


def choose(names: list[str], quant: str, repo: str) -> list[str]:
    """The parts of the one model whose name, in any case, is or ends in ``quant``."""
    models = defaultdict[str, list[str]](list)
    for name in sorted(names):
        if name.lower().endswith(".gguf") and not _NOT_MODELS.search(name):
            models[PART.sub("", name)].append(name)
    tag = re.escape(PART.sub("", quant).removesuffix(".gguf"))
    for before in r"^", r"(?<!UD)[-._/]", r"[-._/]":  # Unsloth's UD-Q4_K_M is not its Q4_K_M
        found = [name for name in models if re.search(rf"{before}{tag}\.gguf$", name, re.I)]
        if len(found) == 1:
            return found if found[0] in models[found[0]] else models[found[0]]
        if found:
            raise QuantdockError(
                f"{repo} has several files for {quant}: name one after the colon, of "
                + ", ".join(found)
            )
    tags = {m[0] if (m := _QUANT.search(n)) else posixpath.basename(n) for n in models}
    others = f"only {', '.join(sorted(tags))}" if tags else "nor any other GGUF file"
    raise QuantdockError(f"{repo} has no {quant}, {others}")


def _listing(repo: str, revision: str | None, hub: dict[str, Any]) -> list[str]:
    """What is cached, where the hub cannot be asked."""
    failure = None
    if not (hub.get("local_files_only") or huggingface_hub.constants.HF_HUB_OFFLINE):
        try:
            return huggingface_hub.list_repo_files(repo, revision=revision, token=hub.get("token"))
        except Exception as error:
            failure = error
    offline: Any = hub | {"local_files_only": True, "force_download": False, "allow_patterns": []}
    try:
        root = Path(huggingface_hub.snapshot_download(repo, revision=revision, **offline))
    except FileNotFoundError:
        raise failure or OSError("it is not in the cache, and the hub is not to be asked") from None
    return [path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()]
