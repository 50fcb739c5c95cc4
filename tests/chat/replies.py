"""Takes a reply's tokens through the output pipeline."""

from typing import NamedTuple

from moray_coordinator.generation.pipeline import OutputPipeline
from moray_coordinator.generation.reply import JoinedChunks
from moray_worker.contract.sampling import Sampling


class Read(NamedTuple):
    text: str
    reasoning: str
    calls: list  # Of names and arguments.
    order: list
    token_ids: list
    finish_reason: str
    reasoning_tokens: int


def read(pieces, tokens, parser, *, stops=(), end_tokens=(), sizes=None):
    """All at once, or in groups whose sizes the generator `sizes` draws."""
    pipeline = OutputPipeline(pieces, Sampling(stop=list(stops)), frozenset(end_tokens), parser=parser)
    joined, done, chunk = JoinedChunks(), 0, None
    while not (chunk and chunk.finish_reason):
        end = done + sizes.randint(0, 4) if sizes else len(tokens)
        joined.add(chunk := pipeline.feed(tokens[done:end], "length" if end >= len(tokens) else None))
        done = end
    whole = joined.whole()
    parts = whole.parts
    assert [call.index for call in parts.calls] == list(range(len(parts.calls)))
    return Read(
        parts.text,
        parts.reasoning,
        [(call.name, call.text) for call in parts.calls],
        [(part.kind, part.text) for part in parts],
        whole.token_ids,
        whole.finish_reason,
        pipeline.reasoning_tokens,
    )
