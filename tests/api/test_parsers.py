"""Any tokens, grouped in any way, through the output pipeline and each parser."""

import json
import random

import pytest

from moray_coordinator.chat import harmony, tags
from moray_coordinator.chat.conversation import Chat, check_chat
from moray_coordinator.chat.tagged_calls import read_call
from moray_coordinator.generation.pipeline import OutputPipeline
from moray_coordinator.generation.reply import JoinedChunks
from tests.api.formats import WEATHER

BROKEN_UTF8 = [b"\xf0\x9f", b"\x98\x80", b"\xff"]
HARMONY_WORDS = ["analysis", "final", "commentary", "assistant", " ", "to", "=", " to=functions.f", "x", "{}"]
TAG_WORDS = ["<", "/", "think>", "tool_call>", "<tool_call>", "</tool_call>", "</think>", "\n", " ", "x"]
CALL_BODIES = ['{"name": "f"}', '<tool_call>{"name": "f"}', "<function=f>", "</function>", "<parameter=a>"]


def read(pieces, tokens, make_parser, stops=(), sizes=None):
    pipeline = OutputPipeline(pieces, stops, frozenset(), parser=make_parser())
    joined, done, chunk = JoinedChunks(), 0, None
    while not (chunk and chunk.finish_reason):
        end = done + sizes.randint(0, 4) if sizes else len(tokens)
        joined.add(chunk := pipeline.feed(tokens[done:end], "length" if end >= len(tokens) else None))
        done = end
    whole = joined.whole()
    calls = [(call.index, call.name, call.text) for call in whole.parts.calls]
    order = [(part.kind, part.text) for part in whole.parts]
    ending = whole.token_ids, whole.finish_reason, pipeline.reasoning_tokens
    return whole.parts.text, whole.parts.reasoning, calls, order, ending


def conversation(**options):
    return check_chat(Chat([{"role": "user", "content": ""}], **options))


def vocabulary(markers, words):
    return [each.encode() for each in (*markers, *words)] + BROKEN_UTF8


def random_conversation(rng):
    return conversation(tools=rng.choice([[], [WEATHER], [WEATHER]]), parallel_tool_calls=rng.random() < 0.7)


@pytest.mark.parametrize(
    ("reply", "text", "reasoning"),
    [
        ("<|channel|>analysis<|message|>x<|end|>final", "final", "x"),
        ("<|channel|>final<|message|>x<|end|><|end|>", "x", ""),
        ("<|channel|>final<|message|>x<|return|>{}", "x\n{}", ""),
        ("<|channel|>analysis<|message|>x<|end|><|start|>assistant<|channel|>final", "", "x"),
        ("<|channel|>analysis<|message|>x<|channel|>final<|message|>{}", "{}", "x"),
        ("<|channel|>commentary to=functions.f<|message|>{}<|call|>", "", "{}"),
        ("x", "x", ""),
    ],
)
def test_harmony_that_breaks_the_rules(reply, text, reasoning):
    pieces, tokens, rest = vocabulary(harmony.MARKERS, HARMONY_WORDS), [], reply.encode()
    while rest:
        piece = max((piece for piece in pieces if rest.startswith(piece)), key=len)
        tokens.append(pieces.index(piece))
        rest = rest.removeprefix(piece)
    parser = harmony.HarmonyParser(dict(enumerate(harmony.MARKERS)), conversation())
    assert read(pieces, tokens, lambda: parser)[:3] == (text, reasoning, [])


def test_random_harmony_leaks_no_marker_and_ignores_grouping():
    rng, pieces, calls = random.Random(0), vocabulary(harmony.MARKERS, HARMONY_WORDS), 0
    weights = [3 if piece == b"<|message|>" else 1 for piece in pieces]
    for _ in range(10_000):
        tokens, chat = (
            rng.choices(range(len(pieces)), weights, k=rng.randint(1, 20)),
            random_conversation(rng),
        )
        stops = rng.choice([(), (), ("xx", "\ufffd{")])

        def make_parser(chat=chat):
            return harmony.HarmonyParser(dict(enumerate(harmony.MARKERS)), chat)

        whole = read(pieces, tokens, make_parser, stops)
        assert read(pieces, tokens, make_parser, stops, rng) == whole
        assert "<|" not in str(whole[:3])
        calls += len(whole[2])
    assert calls > 100


def test_random_tags_lose_no_text_and_ignore_grouping():
    rng, pieces, calls = random.Random(1), vocabulary(tags.TAGS, TAG_WORDS + CALL_BODIES), 0
    for _ in range(10_000):
        tokens, chat = rng.choices(range(len(pieces)), k=rng.randint(1, 16)), random_conversation(rng)
        ids = {tag: token for token, tag in enumerate(tags.TAGS) if rng.random() < 0.6}
        state = rng.choice([tags.State.MAY_REASON, tags.State.REASONING, tags.State.ANSWER])
        constrained, stops = rng.random() < 0.3, rng.choice([(), (), ("xx", "\n<")])

        def make_parser(arguments=(ids, chat, state, constrained)):
            return tags.TagParser(*arguments)

        whole = read(pieces, tokens, make_parser, stops)
        assert read(pieces, tokens, make_parser, stops, rng) == whole
        text, reasoning, found, *_ = whole
        calls += len(found)
        if not found and not stops:
            written = b"".join(pieces[token] for token in tokens).decode(errors="replace")
            if state == tags.State.ANSWER:
                assert text == written
            assert (text + reasoning).count("x") == written.count("x")
    assert calls > 20


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '{"a": 1}\n', '{"a": 1}\n'),
        ({"type": "integer"}, "7", 7),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "array"}, '[1, "é"]', [1, "é"]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"$ref": "#/$defs/code"}, "7", "7"),
    ],
)
def test_a_parameter_gets_its_schemas_type(schema, written, value):
    tool = {"name": "f", "parameters": {"properties": {"a": schema}, "$defs": {"code": {"enum": ["7"]}}}}
    name, arguments = read_call(f"<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>", [tool])
    assert (name, json.loads(arguments)) == ("f", {"a": value})


def test_odd_json_is_no_call_or_a_call_that_can_be_sent():
    for body in (
        "[" * 5000,
        '{"name": 1}',
        '{"name": "f", "arguments": [1]}',
        '{"name": "f", "arguments": {"a": NaN}}',
    ):
        assert read_call(body, []) is None
    assert read_call(r'{"name": "f", "arguments": {"a": "\ud800"}}', []) == ("f", r'{"a": "\ud800"}')
