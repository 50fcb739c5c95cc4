"""Long texts are encoded in pieces. The library's own encoding of the whole is the oracle."""

import random

import psutil
import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from moray_coordinator.text import pieces
from moray_coordinator.text.tokenizer import Tokenizer, load_tokenizer

WORDS = (
    *(
        "moray",
        "eel",
        "don't",
        "I'll",
        "HTTPServer",
        "naïve",
        "e\u0301",
        "海鳝",
        "ปลาไหล",
        "😀",
        "1234567",
        "3.14",
    ),
    *(" ", " ", " ", "  ", "\n", "\n\n", "\r\n", ".", ",", "...", '"', "/", "://", "。", "_", "<", ">"),
    *("<|im_end|>", "</s>", "<a b>", " " * 300, "7" * 700, "a" * 600),
)
# As in the tokenizers of Llama 3 and gpt-oss.
SPLIT = r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+(?i:'s|'t|'ll)?|\p{N}{1,3}"
SPLIT += r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def random_text(rng, words):
    return "".join(rng.choices(WORDS, [1] * (len(WORDS) - 3) + [0.03] * 3, k=words))


def trained(kind):
    made = tokenizers.Tokenizer(models.BPE())
    if kind == "split":
        split = pre_tokenizers.Split(tokenizers.Regex(SPLIT), "isolated")
        made.pre_tokenizer = pre_tokenizers.Sequence(
            [split, pre_tokenizers.ByteLevel(False, use_regex=False)]
        )
        made.normalizer = normalizers.NFC()
    else:  # SentencePiece's: a space comes first, and here merges may even span words.
        made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    made.decoder = tokenizers.decoders.ByteLevel() if kind == "split" else tokenizers.decoders.Metaspace()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=["<s>", "</s>", "<a b>"], show_progress=False
    )
    made.train_from_iterator((random_text(random.Random(seed), 40) for seed in range(200)), trainer)
    made.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return made


@pytest.fixture(scope="module", params=["smollm2", "split", "sentencepiece"])
def whole(request, smollm2):
    if request.param == "smollm2":
        return tokenizers.Tokenizer.from_file(str(smollm2.folder / "tokenizer.json"))
    return trained(request.param)


def test_pieces_give_the_tokens_of_the_whole(whole, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_CHARACTERS", 512)
    ours = Tokenizer(whole.to_str(), whole.get_vocab_size())
    for seed in range(4):
        text = random_text(random.Random(seed), 4000)
        assert len(list(pieces.pieces_of(whole, text))) > 5
        expected = whole.encode(text).ids
        assert ours.encode(text, True) == expected
        assert ours.encode(text, False) == whole.encode(text, add_special_tokens=False).ids
        last = ours.encode(text, True, last=300)
        assert last[-300:] == expected[-300:] and len(last) < len(expected)
        assert "".join(piece for piece, _ in ours.split_at_special_tokens(text)) == text


@pytest.mark.parametrize("unit", ["7", "7 "])
def test_a_text_that_cannot_fit_is_mostly_left_unread(smollm2, unit, monkeypatch):
    ours, read, encode = Tokenizer((smollm2.folder / "tokenizer.json").read_text(), 49152), [], pieces._encode
    monkeypatch.setattr(
        pieces, "_encode", lambda tokenizer, texts: (read.extend(texts), encode(tokenizer, texts))[1]
    )
    with pytest.raises(pieces.TooManyTokens, match="at least"):
        ours.encode(unit * 2 * 10**6, False, most=1000)
    assert sum(map(len, read)) < 400_000


def test_a_stretch_without_breaks_is_encoded_up_to_its_limit(whole, monkeypatch):
    monkeypatch.setattr(pieces, "MAX_STRETCH_CHARACTERS", 100_000)
    ours, text = Tokenizer(whole.to_str(), whole.get_vocab_size()), "7" * 90_000
    expected = whole.encode(text).ids
    assert ours.encode(text, True, most=len(expected)) == expected
    with pytest.raises(pieces.UnbrokenText):
        ours.encode(text * 3, True)


def test_words_that_were_seen_once_do_not_pile_up(folder):
    tokenizer, letters = load_tokenizer(folder, 323), random.Random(0)
    before = psutil.Process().memory_info().rss
    for _ in range(8000):
        tokenizer.encode("".join(letters.choices("qxzjkv", k=250)), False)
    assert psutil.Process().memory_info().rss - before < 30 * 2**20
