"""The program that runs llguidance. Each job compiles one grammar, and makes masks for its requests."""

import json
import sys
import time
from array import array
from collections.abc import Sequence
from functools import partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from moray_worker.contract.confinement import Frame, Job, serve_forks
from moray_worker.execution.grammars.matcher import (
    COMPILED,
    COST,
    DRAFTS,
    END,
    MASK,
    MASKS_AHEAD,
    PROBLEM,
    TOKENS,
)

_COMPILE_SECONDS = 1.4
# Masks may take this long on average, and may save up for a few slower ones.
_SECONDS_PER_VOCABULARY_TOKEN = 1e-7
_LEAST_SECONDS_PER_MASK = 0.005
_MOST_SAVED_SECONDS = 0.5
_SECONDS_PER_TOKEN_READ = 1e-4  # A request that resumes here brings all its tokens at once.
_MEMORY_BYTES = 160 * 2**20
_MEMORY_BYTES_PER_REQUEST = 8 * 2**20
# A row has an item for each optional property that may come next.
_LIMITS = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)


def load_tokenizer(definition: str, vocab_size: int, eos_token_ids: Sequence[int]) -> LLTokenizer:
    """One that reads the spelling of an added token as text.

    llguidance tokenizes the text that a grammar forces. Left to itself it would find `<think>` there,
    allow only that token, and then refuse it for not being text.
    """
    parts = json.loads(definition)
    added = parts["added_tokens"]
    plain = LLTokenizer(json.dumps(parts | {"added_tokens": []}), eos_token=0, slices=[])
    tokens = [plain.decode_bytes([token]) for token in range(plain.vocab_size)]
    tokens = (tokens + [b""] * vocab_size)[:vocab_size]
    markup = set(eos_token_ids)
    for token in added:
        if token["id"] < vocab_size:
            tokens[token["id"]] = token["content"].encode()
            if token["special"] or token["content"][0] + token["content"][-1] in ("<>", "[]"):
                markup.add(token["id"])
    encoder = partial(plain.tokenize_bytes)
    vars(encoder).update(
        tokens=tokens, special_token_ids=sorted(markup), eos_token_id=eos_token_ids[0], bos_token_id=None
    )
    return LLTokenizer(TokenizerWrapper(encoder), eos_token=list(eos_token_ids))


def make_masks(tokenizer: LLTokenizer, job: Job) -> None:
    frames = job.frames()
    job.limit_memory(_MEMORY_BYTES)
    job.limit_seconds(_COMPILE_SECONDS)
    compiled = LLMatcher(tokenizer, next(frames).payload.decode(), log_level=0, limits=_LIMITS)
    compiled.compute_bitmask()  # The first mask builds tables, and is by far the slowest.
    job.send(Frame(COMPILED))
    allowance = max(_LEAST_SECONDS_PER_MASK, _SECONDS_PER_VOCABULARY_TOKEN * tokenizer.vocab_size)
    saved = _MOST_SAVED_SECONDS
    matchers: dict[int, LLMatcher] = {}
    scouts: dict[int, LLMatcher] = {}  # Copies that try drafts, since a failure would be a matcher's last.
    for kind, request_id, payload in frames:
        if kind == END:
            matchers.pop(request_id, None)
            scouts.pop(request_id, None)
            continue
        tokens = array("i", payload).tolist()
        masks = len(tokens) if kind == DRAFTS else 1
        saved = min(saved + masks * allowance, _MOST_SAVED_SECONDS) + _SECONDS_PER_TOKEN_READ * len(tokens)
        job.limit_seconds(saved)
        started = time.thread_time()
        owners = scouts if kind == DRAFTS else matchers
        if request_id not in owners:
            job.limit_memory(_MEMORY_BYTES + _MEMORY_BYTES_PER_REQUEST * (len(matchers) + len(scouts)))
            owners[request_id] = matchers.get(request_id, compiled).deep_copy()
        matcher = owners[request_id]
        if kind == DRAFTS:
            mask = _masks_ahead(matcher, tokens)
        else:
            matcher.consume_tokens(tokens)
            mask = matcher.compute_bitmask()
            if request_id in scouts:
                scouts[request_id].consume_tokens(tokens)
        cost = time.thread_time() - started
        saved = max(0, saved - cost)
        job.limit_seconds(_COMPILE_SECONDS)  # Whoever asks next would be blamed for a death from here on.
        if kind == DRAFTS:
            job.send(Frame(MASKS_AHEAD, request_id, COST.pack(cost) + mask))
        elif problem := _problem_with(matcher):
            job.send(Frame(PROBLEM, request_id, problem.encode()))
        else:
            job.send(Frame(MASK, request_id, COST.pack(cost) + mask))


def _masks_ahead(scout: LLMatcher, drafts: list[int]) -> bytes:
    """The mask after each draft, for as long as the grammar allows them."""
    masks, allowed = [], 0 if scout.is_error() else scout.validate_tokens(drafts)
    for token in drafts[:allowed]:
        scout.consume_token(token)
        masks.append(scout.compute_bitmask())
        if _problem_with(scout):
            masks[-1] = b""
            break
    if masks:
        scout.rollback(len(masks))
    return b"".join(masks)


def _problem_with(matcher: LLMatcher) -> str:
    if matcher.is_error():
        return matcher.get_error().partition("\n")[0][:300]
    # llguidance then allows the end token, as if the answer were complete.
    return "no token can carry it on" if matcher.is_stopped() and not matcher.is_accepting() else ""


def _refuse_all(problem: str, job: Job) -> None:
    for kind, request_id, _ in job.frames():
        if kind in (TOKENS, DRAFTS):
            job.send(Frame(PROBLEM, request_id, problem.encode()))


if __name__ == "__main__":
    try:
        work = partial(make_masks, load_tokenizer(**json.load(sys.stdin.buffer)))
    except ValueError as error:
        work = partial(_refuse_all, f"llguidance cannot read the model's tokenizer: {error!s:.300}")
    serve_forks(work)
