"""The small files that a GGUF file stands for, written to the cache, beside a link to it.

Transformers and vLLM then find a config and a tokenizer where they look for any other model's.
"""

import hashlib
import inspect
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from quantdock.checkpoint.store.gguf import HUB_NAME, LABEL, LINK
from quantdock.checkpoint.store.gguf.architectures import architecture_of, model_config
from quantdock.checkpoint.store.gguf.header import PART, Contents, read_contents
from quantdock.checkpoint.store.gguf.hub import download
from quantdock.checkpoint.store.gguf.metadata import Metadata
from quantdock.checkpoint.store.gguf.tokenizer import Vocabulary
from quantdock.checkpoint.store.gguf.undoing import own_tensors
from quantdock.errors import QuantdockError, naming

_SAMPLING = {
    "temp": "temperature",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def folder_of(source: str | Path, revision: str | None = None, **hub: Any) -> Path:
    path = Path(os.path.expanduser(source)).absolute()
    if not path.exists() and (name := HUB_NAME.fullmatch(str(source))):
        path = download(name[1], name[2], revision, **hub)
    contents = read_contents(path)
    with naming(path := contents.path):
        own_tensors(contents, config := model_config(contents))  # to refuse it before a host starts
        vocabulary = Vocabulary(contents, architecture_of(contents))
        files = _small_files(contents, config, vocabulary)
        maker = Path(inspect.getfile(Vocabulary)).read_bytes()  # of tokenizer.json, which is slow
        key = hashlib.sha256(repr((maker, path, contents.digest, files)).encode()).hexdigest()
        root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        name_there = Path(PART.sub("", path.name)).stem.removesuffix(".gguf")
        folder = root / "quantdock" / "gguf" / key[:16] / name_there
        if not (folder / LINK).is_symlink():
            _write(folder, files | {"tokenizer.json": vocabulary.backend().to_str()}, path)
    return folder


def _small_files(
    contents: Contents, config: dict[str, Any], vocabulary: Vocabulary
) -> dict[str, str]:
    if len(vocabulary.tokens) > config["vocab_size"]:
        raise QuantdockError(
            f"it has {len(vocabulary.tokens):,} tokens, but embeds {config['vocab_size']:,}"
        )
    ids = {"bos_token_id": vocabulary.id_of("bos"), "eos_token_id": vocabulary.ends or None}
    label = {"pad_token_id": None, "quantization_config": {"quant_method": LABEL}}
    keys = Metadata(contents, "general.sampling")
    sampling = {ours: keys.real(theirs, 0.0) for theirs, ours in _SAMPLING.items()}
    sampling["top_k"] = keys.index("top_k", config["vocab_size"])
    if sampling := {key: value for key, value in sampling.items() if value}:
        sampling["do_sample"] = True
    settings = {
        "config.json": config | ids | label,
        "generation_config.json": ids | sampling,
        "tokenizer_config.json": vocabulary.settings,
    }
    return {n: json.dumps(each, indent=2) for n, each in settings.items()} | vocabulary.templates


def _write(folder: Path, files: dict[str, str], weights: Path) -> None:
    """Each file appears whole, and the link last: several processes may be doing the same."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            new = Path(scratch, "file")
            for name, text in files.items():
                (folder / name).parent.mkdir(exist_ok=True)
                new.write_bytes(text.encode())
                new.replace(folder / name)
            new.symlink_to(weights)
            new.replace(folder / LINK)
    except OSError as error:
        raise QuantdockError(
            f"cannot write its config and tokenizer to {folder} ({error.strerror}): set "
            "XDG_CACHE_HOME to a folder that can be written"
        ) from error
