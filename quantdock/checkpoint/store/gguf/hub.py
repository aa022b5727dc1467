"""``ORG/REPO:QUANT``: choosing one model among a repository's files, and fetching only that."""

import posixpath
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import huggingface_hub

from quantdock.checkpoint.store.gguf.header import PART
from quantdock.errors import QuantdockError, first_line

_NOT_MODELS = re.compile(r"mmproj|(^|/)(mtp-|imatrix)|imatrix\.gguf$", re.IGNORECASE)
_QUANT = re.compile(r"(UD-)?((I|T)?Q\d|B?F\d\d|[MN][XV]FP4)\w*(?=\.gguf$)", re.IGNORECASE)


def download(repo: str, quant: str, revision: str | None, **hub: Any) -> Path:
    """The first part. ``hub`` is ``cache_dir`` and its kin."""
    try:
        names = choose(_listing(repo, revision, hub), quant, repo)
        paths = [huggingface_hub.hf_hub_download(repo, n, revision=revision, **hub) for n in names]
    except QuantdockError:
        raise
    except Exception as error:  # the hub client raises its HTTP library's errors too
        raise QuantdockError(f"the hub did not give {repo}:{quant}: {first_line(error)}") from error
    return Path(paths[0])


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
    cached = huggingface_hub.scan_cache_dir(hub.get("cache_dir")).repos if _has_cache(hub) else ()
    for each in (each for each in cached if (each.repo_type, each.repo_id) == ("model", repo)):
        for snapshot in each.revisions:
            if (revision or "main") in (*snapshot.refs, snapshot.commit_hash):
                root = snapshot.snapshot_path
                return [file.file_path.relative_to(root).as_posix() for file in snapshot.files]
    raise failure or FileNotFoundError("it is not in the cache, and the hub is not to be asked")


def _has_cache(hub: dict[str, Any]) -> bool:
    return Path(hub.get("cache_dir") or huggingface_hub.constants.HF_HUB_CACHE).is_dir()
