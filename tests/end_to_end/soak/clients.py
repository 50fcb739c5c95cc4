"""The soak's requests, and the clients that send them."""

import asyncio
import json
import random
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass

import moray

SECRET_PROMPT = "words that must stay out of the log"
_PATTERN = "[a-f]{3}(-[0-9]{2,4}){6}"


@dataclass(frozen=True)
class Case:
    prompt: tuple[int, ...]
    max_tokens: int
    temperature: float
    seed: int
    regex: str | None


def make_cases(count, vocab_size):
    rng = random.Random(0)
    prefixes = [(), *(tuple(rng.choices(range(5, vocab_size), k=length)) for length in (20, 70))]
    return [
        Case(
            prompt=rng.choice(prefixes) + tuple(rng.choices(range(5, vocab_size), k=rng.randint(1, 30))),
            max_tokens=rng.randint(1, 48),
            temperature=rng.choice((0, 0.9)),
            seed=seed,
            regex=_PATTERN if seed % 6 == 0 else None,
        )
        for seed in range(count)
    ]


class Clients:
    def __init__(self, grpc_client, session):
        self.counts = Counter()
        self.differences = set()  # Each a case, and the tokens that it gave.
        self.by_version = Counter()  # Replies that only one version's undisturbed reply equals.
        self._grpc = grpc_client
        self._http = session

    async def ask(self, case):
        pieces = [piece async for piece in self._over_http(case, stream=False)]
        return pieces[0]

    async def keep_asking(self, number, expected, stopping):
        """`expected` has each version's reply to each case. Any failure of a good request is raised."""
        rng, cases = random.Random(number), list(expected)
        while not stopping.is_set():
            [manner] = rng.choices(("streamed", "whole", "slow", "cancelled", "bad"), (10, 4, 2, 2, 2))
            case = rng.choice(cases)
            protocol = "http" if case.regex or number % 2 else "grpc"
            if manner == "bad":
                await self._ask_badly(protocol, rng.choice(([], [-1], [10**6], [7] * 5000)))
            else:
                await self._ask_and_compare(protocol, manner, case, expected[case])
            self.counts[f"{protocol} {manner}"] += 1

    async def _ask_and_compare(self, protocol, manner, case, expected):
        send = self._over_http if protocol == "http" else self._over_grpc
        tokens, text = [], ""
        async with aclosing(send(case, stream=manner != "whole")) as pieces:
            async for new_tokens, new_text in pieces:
                tokens, text = tokens + new_tokens, text + new_text
                if manner == "slow":
                    await asyncio.sleep(1)
                elif manner == "cancelled":
                    expected = [(ids[: len(tokens)], words[: len(text)]) for ids, words in expected]
                    break
        if versions := [number for number, (ids, _) in enumerate(expected) if ids == tokens]:
            assert text in (expected[number][1] for number in versions), (case, text, expected)
            self.by_version[versions[0]] += len(versions) == 1
        else:
            self.differences.add((case, tuple(tokens)))

    async def _ask_badly(self, protocol, prompt):
        if protocol == "http":
            async with self._http.post("/v1/completions", json={"prompt": prompt}) as response:
                assert response.status == 400, await response.text()
            return
        try:
            await self._grpc.generate(prompt)
        except moray.MorayError as error:
            assert error.code == "INVALID_ARGUMENT", error
        else:
            raise AssertionError("a bad prompt was accepted")

    async def _over_grpc(self, case, stream):
        if not stream:
            reply = await self._grpc.generate(case.prompt, **_sampling(case))
            yield reply.token_ids, reply.text
            return
        async with aclosing(self._grpc.stream(case.prompt, **_sampling(case))) as chunks:
            async for chunk in chunks:
                yield chunk.token_ids, chunk.text

    async def _over_http(self, case, stream):
        body = {"prompt": case.prompt, "stream": stream, "return_token_ids": True, **_sampling(case)}
        if case.regex:
            body["structured_outputs"] = {"regex": case.regex}
        async with self._http.post("/v1/completions", json=body) as response:
            assert response.status == 200, await response.text()
            if not stream:
                yield _piece(await response.json())
                return
            async for line in response.content:
                if line.startswith(b"data: {"):
                    yield _piece(json.loads(line.removeprefix(b"data: ")))


def _sampling(case):
    chosen = {"max_tokens": case.max_tokens, "temperature": case.temperature, "seed": case.seed}
    return chosen | {"top_p": 1, "top_k": 0, "ignore_eos": not case.regex}


def _piece(event):
    assert "error" not in event, event
    [choice] = event["choices"]
    return choice["token_ids"], choice["text"]
