"""Any tokens, grouped in any way, through the output pipeline and each parser."""

import random
from functools import partial

from moray_coordinator.chat.dialect import CALL_FORMATS
from moray_coordinator.chat.reading.answer import Offer
from moray_coordinator.chat.reading.harmony import MARKERS, HarmonyParser
from moray_coordinator.chat.reading.tags import State, TagParser
from moray_coordinator.chat.tools import Tool
from tests.chat.replies import read

TOOLS = {"f": Tool("f", parameters={"properties": {"a": {"type": "integer"}, "b": {"type": "string"}}})}
BROKEN_UTF8 = [b"\xf0\x9f", b"\x98\x80", b"\xff"]
HARMONY_WORDS = ["analysis", "final", "commentary", "assistant", " ", "to", "=", " to=functions.f", "x", "{}"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TAG_WORDS = ["<", "/", "think>", "tool_call>", "<tool_call>", "</tool_call>", "</think>", "\n", " ", "x"]
CALL_WORDS = ['{"name": "f"}', '<tool_call>{"name": "f"}', "<function=f>", "</function>", "<parameter=a>"]
CALL_WORDS += ['{"name": "f", "parameters": {', "<TOOLCALL>[", "}", '"', "</parameter>"]


def vocabulary(*words):
    return [word.encode() for word in words] + BROKEN_UTF8


def test_random_harmony_leaks_no_marker_and_ignores_grouping():
    rng, pieces, calls = random.Random(0), vocabulary(*MARKERS, *HARMONY_WORDS), 0
    weights = [3 if piece == b"<|message|>" else 1 for piece in pieces]
    for _ in range(10_000):
        tokens = rng.choices(range(len(pieces)), weights, k=rng.randint(1, 20))
        tools, stops = rng.choice([{}, TOOLS, TOOLS]), rng.choice([(), (), ("xx", "\ufffd{")])
        parser = partial(HarmonyParser, dict(enumerate(MARKERS)), tools, rng.random() < 0.7)
        whole = read(pieces, tokens, parser(), stops=stops)
        assert read(pieces, tokens, parser(), stops=stops, sizes=rng) == whole
        assert "<|" not in str(whole.order)
        calls += len(whole.calls)
    assert calls > 100


def test_random_tags_lose_no_text_and_ignore_grouping():
    rng, pieces, calls = random.Random(1), vocabulary(*TAGS, *TAG_WORDS, *CALL_WORDS), 0
    for _ in range(10_000):
        tokens = rng.choices(range(len(pieces)), k=rng.randint(1, 16))
        ids = {tag: token for token, tag in enumerate(TAGS) if rng.random() < 0.6}
        offer = Offer(rng.choice(CALL_FORMATS).syntax, rng.choice([{}, TOOLS, TOOLS]), rng.random() < 0.7)
        state, stops = rng.choice(list(State)), rng.choice([(), (), ("xx", "\n<")])
        parser = partial(TagParser, ids, offer, state, constrained=rng.random() < 0.3)
        whole = read(pieces, tokens, parser(), stops=stops)
        assert read(pieces, tokens, parser(), stops=stops, sizes=rng) == whole
        calls += len(whole.calls)
        if not whole.calls and not stops:
            written = b"".join(pieces[token] for token in tokens).decode(errors="replace")
            if state == State.ANSWER:
                assert whole.text == written
            assert (whole.text + whole.reasoning).count("x") == written.count("x")
    assert calls > 100
