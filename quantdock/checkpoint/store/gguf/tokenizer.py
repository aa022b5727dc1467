"""The files of a tokenizer that splits text as llama.cpp does with the same metadata."""

import re
from functools import cached_property
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from quantdock.checkpoint.store.gguf.header import Contents
from quantdock.checkpoint.store.gguf.metadata import Metadata
from quantdock.errors import QuantdockError, UnsupportedFormat


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]  # applied in turn
    keeps_words: bool = False  # a piece that is a token is not built up by merges
    adds_bos: bool = False  # where the file does not say


_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_words(digits: str, marks: str = "") -> tuple[str]:
    words, others = rf"{_LEAD}[\p{{L}}{marks}]+", rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*"
    return (rf"{_ENDINGS}|{words}|\p{{N}}{digits}|{others}|{_SPACES}",)


def _by_case(digits: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK_V2 = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10d0}-\x{10ff}]]+",
    r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+",
    r"\s+$",
    r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+",
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
# By tokenizer.ggml.pre.
SPLITTINGS = {
    **dict.fromkeys(["llama-bpe", "llama3", "pixtral"], _Splitting(_by_words("{1,3}"), True, True)),
    **dict.fromkeys(["dbrx", "smaug-bpe"], _Splitting(_by_words("{1,3}"))),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _Splitting(_by_words(""))),
    "qwen35": _Splitting(_by_words("", r"\p{M}")),
    "glm4": _Splitting(_by_words("{1,3}"), keeps_words=True),
    "tekken": _Splitting(_by_case(""), keeps_words=True, adds_bos=True),
    "gpt-4o": _Splitting(_by_case("{1,3}", f"{_ENDINGS}?")),
    "gpt-2": _Splitting((_GPT_2,)),
    "smollm": _Splitting((r"\p{N}", _GPT_2)),
    "deepseek-llm": _Splitting(_DEEPSEEK_V2),
    "deepseek-v3": _Splitting(_DEEPSEEK_V3),
}
# A file names one or two of the tokens that end an answer. The others are known by their text.
_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "<|return|>", "<|call|>"),
}
_USUAL_PIECES = {"unknown": 0, "bos": 1, "eos": 2}  # SentencePiece's
_TEMPLATE_NAME = re.compile(r"\w{1,64}", re.ASCII)
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_SPECIAL = TokenType.CONTROL, TokenType.UNKNOWN


class Vocabulary:
    """Cheap until ``backend`` is called."""

    def __init__(self, contents: Contents, architecture: str) -> None:
        self._keys, self._chat = (Metadata(contents, n) for n in ("tokenizer.ggml", "tokenizer"))
        kind, pattern = self._keys.text("model"), self._keys.text("pre", "default")
        if kind not in ("llama", "gpt2"):
            raise UnsupportedFormat(f"its kind of tokenizer, {kind!r:.40}, is not supported")
        if kind == "gpt2" and pattern not in SPLITTINGS:
            raise UnsupportedFormat(
                f"its tokenizer's pattern, {pattern!r:.40}, has not been checked, so it is not "
                f"read; these are: {', '.join(SPLITTINGS)}"
            )
        self._splitting = SPLITTINGS[pattern] if kind == "gpt2" else None
        self._strips = architecture == "phi3" and kind == "llama"
        self.tokens: list[str] = self._keys.texts("tokens")
        normal = [TokenType.NORMAL] * len(self.tokens)
        self._types = self._keys.numbers("token_type", len(self.tokens), normal)

    def id_of(self, role: str) -> int | None:
        usual = -1 if self._splitting else _USUAL_PIECES.get(role, -1)
        return self._keys.index(f"{role}_token_id", len(self.tokens), usual)

    @property
    def ends(self) -> list[int]:
        """In gpt-oss, <|end|> only ends one message of an answer."""
        texts = _ENDS - {"<|end|>"} if "<|return|>" in self._added.values() else _ENDS
        known = (i for i, text in self._added.items() if text in texts)
        found = *map(self.id_of, ("eos", "eot", "eom")), *known
        return [each for each in dict.fromkeys(found) if each is not None]

    @property
    def settings(self) -> dict[str, Any]:
        """tokenizer_config.json."""
        roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
        ids = {f"{ours}_token": self.id_of(theirs) for ours, theirs in roles.items()}
        # Transformers would match any other in the text, where llama.cpp does not.
        named = {key: self.tokens[i] for key, i in ids.items() if i in self._added}
        usual = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        }
        return usual | named

    @property
    def templates(self) -> dict[str, str]:
        """By the file in which Transformers looks for each. Only its sandbox runs them."""
        keys = {"chat_template.jinja": "chat_template"}
        for name in filter(_TEMPLATE_NAME.fullmatch, self._chat.texts("chat_templates", [])):
            keys[f"additional_chat_templates/{name}.jinja"] = f"chat_template.{name}"
        return {file: text for file, key in keys.items() if (text := self._chat.text(key, ""))}

    def backend(self) -> Tokenizer:
        ids = {token: i for i, token in enumerate(self.tokens)}
        splitting = self._splitting
        tokenizer = self._of_bytes(ids, splitting) if splitting else self._of_pieces(ids)
        tokenizer.add_tokens([self._added_token(i, text) for i, text in self._added.items()])
        adds_bos = splitting is None or splitting.adds_bos
        first, last = (
            [(f"<{role}>", i)]
            if self._keys.flag(f"add_{role}_token", usual) and (i := self.id_of(role)) is not None
            else []
            for role, usual in (("bos", adds_bos), ("eos", False))
        )
        before, after = ([name for name, _ in each] for each in (first, last))
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[*before, "$A", *after],
            pair=[*before, "$A", *after, *before, "$B:1", *after],
            special_tokens=[
                {"id": name, "ids": [i], "tokens": [self.tokens[i]]} for name, i in first + last
            ],
        )
        return tokenizer

    @cached_property
    def _added(self) -> dict[int, str]:
        """Those that are matched whole, before the text is split. Some files mislabel the ends."""
        kinds, eos = (*_SPECIAL, TokenType.USER_DEFINED), self.id_of("eos")
        texts = ((i, text) for i, text in enumerate(self.tokens) if text)
        return {
            i: text for i, text in texts if self._types[i] in kinds or text in _ENDS or i == eos
        }

    def _added_token(self, i: int, text: str) -> AddedToken:
        strips = self._strips and text not in ("<unk>", "<s>", "<|endoftext|>")
        is_special = self._types[i] in _SPECIAL or text in _ENDS
        return AddedToken(text, normalized=False, special=is_special, rstrip=strips)

    def _of_bytes(self, ids: dict[str, int], splitting: _Splitting) -> Tokenizer:
        pairs = (merge.partition(" ")[::2] for merge in self._keys.texts("merges"))
        tokenizer = _merging(ids, list(pairs), ignore_merges=splitting.keeps_words)
        splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in splitting.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _of_pieces(self, ids: dict[str, int]) -> Tokenizer:
        """SentencePiece joins first the neighbours that make the token of the best score."""
        scores = self._keys.numbers("scores", len(self.tokens), [0] * len(self.tokens))
        ranked = [i for i, kind in enumerate(self._types) if kind == TokenType.NORMAL]
        if len({scores[i] for i in ranked}) > 1:  # or the converter had none, and the order says
            ranked.sort(key=lambda i: (-scores[i], -len(self.tokens[i])))
        texts = (self.tokens[i] for i in ranked)
        cuts = ((text[:n], text[n:]) for text in texts for n in range(min(len(text), 256))[:0:-1])
        merges = [(left, right) for left, right in cuts if left in ids and right in ids]
        unknown = next((t for i, t in self._added.items() if self._types[i] == _SPECIAL[1]), None)
        tokenizer = _merging(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        prefix = self._keys.flag("add_space_prefix", True)
        spaces = [normalizers.Prepend(_SPACE)] * prefix + [normalizers.Replace(" ", _SPACE)]
        tokenizer.normalizer = normalizers.Sequence(spaces)
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * prefix)
        return tokenizer


def _merging(ids: dict[str, int], merges: list[tuple[str, str]], **options: Any) -> Tokenizer:
    for left, right in merges:  # the library panics on some of these
        if not (left in ids and right in ids and left + right in ids):
            raise QuantdockError(f"its vocabulary lacks a token of the merge {(left, right)!r:.60}")
    return Tokenizer(models.BPE(ids, merges, **options))
