"""Fuzz the reply parsers: `pip install atheris`, then `python -m tests.fuzz.tool_calls -max_total_time=600`.

Whatever a model says, the result does not depend on how its tokens are grouped, a reply without calls keeps
its text, sound JSON arguments come out unchanged, and the reply can be sent back as history.
"""

import itertools
import json
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["moray_coordinator.chat"]):
    from moray_coordinator.chat.dialect import CALL_FORMATS
    from moray_coordinator.chat.reading.answer import Offer
    from moray_coordinator.chat.reading.harmony import MARKERS, HarmonyParser
    from moray_coordinator.chat.reading.tags import State, TagParser
    from moray_coordinator.chat.tools import Tool

from tests.chat.models import QUESTION, call, model
from tests.chat.replies import read

TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<TOOLCALL>", "</TOOLCALL>")
WORDS = (
    *("<function=", "<function=f>", "</function>", "<parameter=", "</parameter>", "\n</parameter>\n"),
    *(f"<parameter={key}>\n" for key in "sinaou"),
    *(f'"{key}": ' for key in ("name", "arguments", "parameters", "function", "type", *"sinaou")),
    *('{"name": "f", "arguments": ', '{"name": "', '"f"', "true", "None", "null", "1e999", "9" * 5000),
    *("\\u", "\\ud83d", "\\ude00", "\\x", "\\U0010ffff", "[" * 60, '{"o": ' * 60, "é", "²", "\u2028", "\xa0"),
    *("analysis", "final", "commentary", "assistant", " to=", " to=functions.", "functions.f", "json"),
)
# An input's bytes are its tokens: ASCII, markup, and parts of characters.
PIECES = [bytes([byte]) for byte in range(128)] + [each.encode() for each in (*MARKERS, *TAGS, *WORDS)]
PIECES += [b"\xf0\x9f", b"\x98\x80", b"\xff"]
END = len(PIECES)
TYPES = {"s": "string", "i": "integer", "n": ["string", "null"], "a": "array", "o": ["object", "string"]}
TOOLS = {"f": Tool("f", parameters={"properties": {key: {"type": kind} for key, kind in TYPES.items()}})}
SEEDS = (
    """x</think><tool_call>{"name": "f", "arguments": {"s": "x\\ud83d\\ude00", "i": "7"}}</tool_call>x""",
    """<TOOLCALL>[{'arguments': {'a': [None, '\\x41']}, 'name': 'f'}, {"name": "f", "s": 1}]</TOOLCALL>""",
    """{"function": {"name": "f", "parameters": "{\\"o\\": {\\"s\\": \\"\\\\u00e9\\"}}"}}""",
    "<tool_call><function=f><parameter=s>\nx\n</parameter>\n<parameter=a>\n[1]\n</parameter>\n</function>",
    "<think>x<function=f><parameter=o>\n{'a': 1}\n<parameter=n>\nNone\n</parameter>\n</tool_call></think>",
    '<|channel|>analysis<|message|>x<|end|><|start|> to=functions.f<|message|>{"i": "1", "s": 2}<|call|>',
    '[{"a": "\\u00e9\\n", "s": -1.5e3}, true, null]',
)


def choose_parser(rng):
    def ids(words):
        return {word: PIECES.index(word.encode()) for word in words}

    parallel = rng.random() < 0.7
    if rng.random() < 0.25:
        markers = {token: marker for marker, token in ids(MARKERS).items()}
        return partial(HarmonyParser, markers, TOOLS, parallel), "gptoss"
    offer = Offer(rng.choice(CALL_FORMATS).syntax, TOOLS, parallel)
    parser = partial(
        TagParser, ids(rng.choice([(), TAGS])), offer, rng.choice(list(State)), rng.random() < 0.2
    )
    return parser, rng.choice(["qwen3_6", "llama3_1", "nemotron_3_nano"])


def check_reply(tokens, rng):
    (parser, name), ending = choose_parser(rng), rng.choice([[], [END]])
    whole, grouped = (
        read(PIECES, tokens + ending, parser(), end_tokens=[END], sizes=sizes) for sizes in (None, rng)
    )
    assert whole == grouped
    if name != "gptoss" and not whole.calls:
        assert (whole.text + whole.reasoning).count("x") == spelled(tokens).count("x")
    calls = [call("a", *each) for each in whole.calls]
    turn = {"role": "assistant", "content": whole.text, "reasoning": whole.reasoning, "tool_calls": calls}
    model(name).prompt([QUESTION, turn, QUESTION]).encode()


def check_sound_json(tokens):
    try:
        json.loads(arguments := f'{{"u": {spelled(tokens)}}}', parse_constant=int)
    except (ValueError, RecursionError):
        return
    reply = f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'.encode()
    parser = TagParser({}, Offer(CALL_FORMATS[-1].syntax, {"f": Tool("f")}, True), State.ANSWER, False)
    [(_, copied)] = read([reply], [0], parser).calls
    assert json.loads(copied) == json.loads(arguments)


def spelled(tokens):
    return b"".join(PIECES[token] for token in tokens).decode(errors="replace")


def check(data):
    tokens = [byte if byte < 128 else 128 + (byte - 128) % (END - 128) for byte in data[1:]]
    check_reply(tokens, random.Random(data[:1]))
    check_sound_json(tokens)


def as_input(text):
    rest, tokens = text.encode(), []
    while rest:
        tokens.append(PIECES.index(piece := max(filter(rest.startswith, PIECES), key=len)))
        rest = rest.removeprefix(piece)
    return bytes(tokens)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for place, (setting, seed) in enumerate(itertools.product(range(12), SEEDS)):
            Path(corpus, str(place)).write_bytes(bytes([setting]) + as_input(seed))
        atheris.Setup([sys.argv[0], "-max_len=160", "-timeout=10", *sys.argv[1:], corpus], check)
        atheris.Fuzz()
