import random

import pytest

from moray_coordinator.generation.pipeline import OutputPipeline
from moray_worker.contract.sampling import Sampling

BYTES = [bytes([value]) for value in range(256)]


def stream(pieces, stops=(), stop_ids=frozenset()):
    """Feeds a piece a token, and returns the chunks."""
    pipeline, chunks = OutputPipeline(pieces, Sampling(stop=list(stops)), stop_ids), []
    for token in range(len(pieces)):
        chunks.append(pipeline.feed([token], "length" if token == len(pieces) - 1 else None))
        if chunks[-1].finish_reason:
            break
    return chunks


def test_a_stop_across_tokens_is_held_back_and_cut():
    chunks = stream([b"ab", b"c", b"de", b"f"], ["bcd"])
    assert [chunk.parts.text for chunk in chunks] == ["a", "", ""]
    assert chunks[-1].finish_reason == "stop"


def test_a_held_stop_prefix_is_flushed_at_the_end():
    chunks = stream([b"ab", b"c"], ["bcd"])
    assert [chunk.parts.text for chunk in chunks] == ["a", "bc"]
    assert chunks[-1].finish_reason == "length"


def test_the_stop_that_ends_first_wins():
    assert stream([b"xabcd"], ["abcd", "bc"])[0].parts.text == "xa"


def test_a_stop_token_has_no_text_and_flushes_what_was_held():
    chunks = stream([b"ab", b"!", b"z"], ["bc"], {1})
    assert [(chunk.parts.text, chunk.token_ids) for chunk in chunks] == [("a", [0]), ("b", [1])]


@pytest.mark.parametrize(
    ("data", "texts"),
    [
        (b"\xf0\x9f\x98\x80", ["", "", "", "😀"]),
        (b"\x80\x41", ["\ufffd", "A"]),
        (b"\xe2\x82", ["", "\ufffd"]),
    ],
)
def test_characters_split_over_tokens(data, texts):
    assert [chunk.parts.text for chunk in stream([BYTES[value] for value in data])] == texts


def read_by_character(text, stops):
    for end in range(1, len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, found))], "stop"
    return text, "length"


def test_any_grouping_of_any_tokens_gives_the_text_read_a_character_at_a_time():
    rng = random.Random(0)
    pieces = [b"a", b"b", b"ab", b"bba", b"", b"\xc3", b"\xa9", b"\xf0\x9f", b"\x98\x80", b"\xff", b"\xa9a"]
    for _ in range(5000):
        tokens = rng.choices(range(len(pieces)), k=rng.randint(1, 14))
        stops = ["".join(rng.choices("aabé😀\ufffd", k=rng.randint(1, 4))) for _ in range(rng.randint(0, 3))]
        whole = OutputPipeline(pieces, Sampling(stop=stops), frozenset()).feed(tokens, "length")
        decoded = b"".join(pieces[token] for token in tokens).decode(errors="replace")
        assert (whole.parts.text, whole.finish_reason) == read_by_character(decoded, stops)

        pipeline = OutputPipeline(pieces, Sampling(stop=stops), frozenset())
        text, ids, finish_reason = "", [], None
        while not finish_reason:
            end = len(ids) + rng.randint(0, 4)
            chunk = pipeline.feed(tokens[len(ids) : end], "length" if end >= len(tokens) else None)
            text, ids, finish_reason = text + chunk.parts.text, ids + chunk.token_ids, chunk.finish_reason
        assert (text, ids, finish_reason) == (whole.parts.text, whole.token_ids, whole.finish_reason)
