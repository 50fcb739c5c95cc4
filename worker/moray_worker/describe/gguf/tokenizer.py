"""Restate a GGUF vocabulary as a tokenizer.json that gives llama.cpp's token ids."""

import json
from typing import Any, NamedTuple

from moray_worker.describe.config import Config

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_SPACE = "▁"
# Files often list only one end token, so llama.cpp knows the others by their spelling.
_END_TOKENS = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"}

_CONTRACTION = r"'(?:[sdmt]|ll|ve|re)"
_SPACES = r"\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|{_SPACES}"
_LLAMA3 = rf"(?i:{_CONTRACTION})|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|\s*[\r\n]+|{_SPACES}"
_QWEN35 = (
    rf"(?i:{_CONTRACTION})|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}"
)
_CASED_WORD = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_SYMBOLS}[\r\n/]*|\s*[\r\n]+|{_SPACES}"


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]
    """Applied in turn, to cut a text into the words within which pairs merge."""
    whole_words: bool = False
    """Whether a word that is a token skips merging."""
    adds_bos: bool = False


_SPLITTINGS = {
    **dict.fromkeys(
        ("falcon-h1", "falcon3", "llama-bpe", "llama3", "llama-v3"), _Splitting((_LLAMA3,), True, True)
    ),
    **dict.fromkeys(("smaug-bpe", "dbrx"), _Splitting((_LLAMA3,))),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Splitting((r"\p{N}", _GPT2))),
    "gpt-2": _Splitting((_GPT2,)),
    "qwen35": _Splitting((_QWEN35,)),
    "tekken": _Splitting((_TEKKEN,), True, True),
}


def tokens_of(fields: Config) -> list[str]:
    return _list(fields, "tokens", str)


def stop_token_ids(fields: Config) -> list[int]:
    tokens = tokens_of(fields)
    named = [_token_id(fields, name, tokens) for name in ("eos", "eot", "eom")]
    spelled = [index for index, token in enumerate(tokens) if token in _END_TOKENS]
    return [index for index in named if index is not None] + spelled


def named_tokens(fields: Config) -> dict[str, str]:
    """The variables of a chat template, such as `bos_token`."""
    tokens, names = tokens_of(fields), {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    ids = {name: _token_id(fields, key, tokens) for name, key in names.items()}
    return {f"{name}_token": tokens[index] for name, index in ids.items() if index is not None}


def tokenizer_definition(fields: Config) -> str | None:
    """None if the file has no vocabulary."""
    kind = fields.choice("tokenizer.ggml.model", ("gpt2", "llama", "none", "no_vocab"), "none")
    tokens = tokens_of(fields)
    if kind not in ("gpt2", "llama") or not tokens:
        return None
    types = _list(fields, "token_type", int, len(tokens)) or [_NORMAL] * len(tokens)
    types = [_CONTROL if token in _END_TOKENS else each for token, each in zip(tokens, types, strict=True)]
    vocabulary = {token: index for index, token in enumerate(tokens) if token and types[index] != _UNUSED}
    parts, adds_bos = _byte_level(fields, vocabulary) if kind == "gpt2" else _pieces(fields, vocabulary)
    parts["model"] |= {"type": "BPE", "vocab": vocabulary}
    plain_match = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": index, "content": token, "special": types[index] != _USER_DEFINED, **plain_match}
        for token, index in vocabulary.items()
        if types[index] in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    ends = _post_processor(fields, tokens, adds_bos)
    return json.dumps({"version": "1.0", "added_tokens": added, "post_processor": ends, **parts})


def _byte_level(fields: Config, vocabulary: dict[str, int]) -> tuple[dict[str, Any], bool]:
    splitting = _SPLITTINGS[fields.choice("tokenizer.ggml.pre", _SPLITTINGS)]
    pairs = (merge.partition(" ")[::2] for merge in _list(fields, "merges", str))
    merges = [pair for pair in pairs if all(piece in vocabulary for piece in (*pair, "".join(pair)))]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitting.patterns
    ]
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "decoder": to_bytes,
        "model": {"merges": merges, "ignore_merges": splitting.whole_words},
    }, splitting.adds_bos


def _pieces(fields: Config, vocabulary: dict[str, int]) -> tuple[dict[str, Any], bool]:
    """SentencePiece merges whichever neighbours make the token with the best score."""
    count = len(tokens_of(fields))
    scores = _list(fields, "scores", float, count) or [0.0] * count
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if fields.flag("tokenizer.ggml.add_space_prefix", True):
        normalizers.append({"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"merges": merges, "byte_fallback": True},
    }, True


def _post_processor(fields: Config, tokens: list[str], adds_bos: bool) -> dict[str, Any]:
    ids = {}
    for name, default in ("bos", adds_bos), ("eos", False):
        index = _token_id(fields, name, tokens)
        if index is not None and fields.flag(f"tokenizer.ggml.add_{name}_token", default):
            ids[name] = index
    bos, eos = ([{"SpecialToken": {"id": name, "type_id": 0}}] * (name in ids) for name in ("bos", "eos"))
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [*bos, first, *eos],
        "pair": [*bos, first, second, *eos],
        "special_tokens": {name: {"id": name, "ids": [i], "tokens": [tokens[i]]} for name, i in ids.items()},
    }


def _token_id(fields: Config, name: str, tokens: list[str]) -> int | None:
    """llama.cpp too ignores an id outside the vocabulary, which is how some converters write "none"."""
    index = fields.get(f"tokenizer.ggml.{name}_token_id")
    return index if type(index) is int and 0 <= index < len(tokens) else None


def _list(fields: Config, name: str, kind: type, length: int | None = None) -> list[Any]:
    key = f"tokenizer.ggml.{name}"
    items = fields.get(key, [])
    # The items of a GGUF array all have one type.
    if not isinstance(items, list) or (items and (type(items[0]) is not kind or len(items) < (length or 0))):
        raise fields.refusal(key, f"must list a {kind.__name__} for each item")
    return items[:length]
