"""Fuzz the way from a constraint to masks: `python -m tests.fuzz.grammars -max_total_time=600`.

Whatever a client asks for is refused, or gives masks that never run dry and answers that obey it. The check
and the masks are made in the server's own confined jobs, so a crash of llguidance must be a refusal too.
Coverage guides only the Python: llguidance's wheel is not instrumented.
"""

import asyncio
import json
import random
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["moray_coordinator", "moray_worker", "llguidance", "tests.support"]):
    from llguidance.gbnf_to_lark import any_to_lark

    from moray_coordinator.chat.conversation import Chat
    from moray_coordinator.errors import InvalidRequest
    from moray_coordinator.generation.request import Request
    from moray_coordinator.text.grammar import Constraint
    from moray_coordinator.text.json_values import parse_json
    from moray_worker.execution.grammars.matcher import GrammarJob, Matcher, wait_for_masks
    from tests.support import grammars

from moray_coordinator.model import load_served_model
from moray_worker.contract.confinement import ForkServer
from moray_worker.describe.metadata import open_checkpoint
from tests.api.formats import write_thinker

KINDS = ("json_schema", "tool", "regex", "choice", "grammar")
STEPS = 24


def request_from(data):
    """The first byte is the kind, and the rest is the client's text."""
    kind, text = KINDS[data[0] % len(KINDS)], data[1:].decode(errors="replace")
    if kind == "tool":
        tool = {"function": {"name": "f", "parameters": parse_json(kind, text)}}
        chat = Chat([{"role": "user", "content": "Hi"}], [tool], "required", reasoning_effort="none")
        return Request([chat])
    if kind == "grammar":
        with suppress(Exception):  # Here too, only so that its coverage guides the fuzzer.
            any_to_lark(text[:2000])
    value = parse_json(kind, text) if kind in ("json_schema", "choice") else text
    return Request([[7]], constraint=Constraint(kind, value, kind))


def mutate(data, most, seed):
    """Half of the time a fresh constraint, since few edits of bytes leave one that parses."""
    if (rng := random.Random(seed)).random() < 0.5:
        return atheris.Mutate(data, most)
    kind, value, _ = grammars.constraint(rng)
    kind = rng.choice((kind, "tool")) if kind == "json_schema" else kind
    return (bytes([KINDS.index(kind)]) + (value if isinstance(value, str) else json.dumps(value)).encode())[
        :most
    ]


class Server:
    def __init__(self, folder):
        self.model = load_served_model("tiny", open_checkpoint(write_thinker(folder)))
        self.ends = self.model.validator.eos_token_ids
        setup = {"definition": self.model.tokenizer.definition, "vocab_size": self.model.prompts.vocab_size}
        self.forks = ForkServer(
            "moray_worker.execution.grammars.masker",
            json.dumps(setup | {"eos_token_ids": self.ends}).encode(),
        )
        self.runner, self.outcomes = asyncio.Runner(), Counter()

    def follow(self, data):
        self.outcomes[self._outcome(data or b"\0")] += 1
        if self.outcomes.total() % 2000 == 0:
            print(dict(self.outcomes), flush=True)

    def _outcome(self, data):
        try:
            request = request_from(data)
            [valid] = self.runner.run(self.model.validator.validate(request, 2**16))
        except InvalidRequest as error:
            assert str(error).encode()
            # No schema of a tool that is not strict is refused.
            assert error.field != "tools" or "cannot be used" not in str(error), error
            return "refused"
        job = GrammarJob(self.forks, valid.grammar)
        with job.socket:
            outcome, tokens = self._walk(Matcher(0, job, ()), random.Random(data))
        job.socket.close()  # It may have been restarted.
        if outcome == "complete" and request.constraint:
            text = b"".join(self.model.tokenizer.token_bytes[token] for token in tokens)
            grammars.check_obeyed(request.constraint, text.decode(errors="replace"))
        return outcome

    def _walk(self, matcher, rng):
        tokens = []
        for _ in range(STEPS):
            wait_for_masks([matcher], 30)
            assert matcher.is_answered
            if matcher.problem is not None:
                return "refused by the replica", tokens
            allowed = np.flatnonzero(np.unpackbits(np.frombuffer(matcher.mask, np.uint8), bitorder="little"))
            assert len(allowed) and allowed[-1] < self.model.prompts.vocab_size
            if (token := int(rng.choice(allowed))) in self.ends:
                return "complete", tokens
            tokens.append(token)
            matcher.catch_up(tokens, 0)
        return "cut", tokens


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        atheris.Setup(sys.argv, Server(Path(folder)).follow, custom_mutator=mutate)
        atheris.Fuzz()
