"""`moray bench serving`: its arithmetic, its workloads, and its reading of Moray and of a plainer server."""

import asyncio
import itertools
import json
import random
import time
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from moray.bench.http_load import open_session
from moray.bench.serving.completions import ask, first_model
from moray.bench.serving.figures import Reply, summarize
from moray.bench.serving.rows import Load
from moray.cli.main import build_parser
from moray_coordinator.errors import GenerationFailed
from moray_worker.contract.errors import StartupError
from tests.cli.running import run_moray


def test_the_rate_counts_what_came_inside_the_window_and_the_waits_what_was_sent_in_it():
    early = Reply(0, {1: 10, 11: 10, 12: 20}, tokens=8)  # 6 of its tokens are inside.
    inside = Reply(11, {11.5: 1, 15.5: 4}, tokens=5, cached_tokens=30)
    late = Reply(18, {19: 3, 26: 9}, tokens=8, cached_tokens=10)  # And 2 of these.
    figures = summarize([early, inside, late], 10, 20)
    assert (figures["requests"], figures["tok_s"], figures["cached_tokens"]) == (2, 1.3, 20)
    assert (figures["ttft_p50_ms"], figures["ttft_p99_ms"], figures["tpot_p50_ms"]) == (500, 1000, 1000)
    assert (figures["gap_p50_ms"], figures["gap_p99_ms"]) == (4000, 10_000)


def test_percentiles_are_by_nearest_rank():
    waits = random.Random(0).sample(range(1, 201), 200)
    figures = summarize([Reply(0, {wait / 1000: 1}, tokens=1) for wait in waits], 0, 1)
    assert [figures[f"ttft_p{percent}_ms"] for percent in (50, 90, 99)] == [100, 180, 198]
    assert figures["tpot_p50_ms"] is figures["gap_p50_ms"] is figures["cached_tokens"] is None


def requests_of(monkeypatch, row, *numbers, seconds=1600, names_ids=True):
    """Against a server on which every request takes a second."""
    clock, asked = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    async def answer(prompt, tokens, with_ids=False):
        asked.append((list(prompt), tokens))
        clock[0] += 1
        return Reply(clock[0] - 1, {clock[0]: 1}, tokens, token_ids=[7] * tokens * (with_ids and names_ids))

    asyncio.run(row(Load(answer, vocab_size=3000, seconds=seconds), *numbers))
    return asked


def test_chats_have_the_same_mixed_lengths_in_every_run_and_other_tokens(monkeypatch):
    once, again = (requests_of(monkeypatch, Load.chat, 1) for _ in range(2))
    lengths = [[(len(prompt), tokens) for prompt, tokens in run] for run in (once, again)]
    assert lengths[0] == lengths[1] and once[0] != again[0]
    for side in zip(*lengths[0], strict=True):
        assert (len(side), max(side)) == (2000, 2048)
        assert sum(side) / len(side) == pytest.approx(330, rel=0.05)


@pytest.mark.parametrize("names_ids", [True, False])
def test_an_agents_turn_resends_all_that_came_before(monkeypatch, names_ids):
    turns = requests_of(monkeypatch, Load.agent, 1, 50, seconds=4, names_ids=names_ids)
    sizes = [(len(prompt), tokens) for prompt, tokens in turns[:4]]
    assert sizes == [(50, 1), (350, 1), (651, 150), (1101, 150)]
    for (before, tokens), (prompt, _) in itertools.pairwise(turns[1:]):
        assert prompt[: len(before)] == before
        assert (prompt[len(before) : -300] == [7] * tokens) == names_ids


def test_it_runs_every_kind_of_row_on_moray_and_goes_on_past_one_that_is_refused(plain):
    plain.replica.script = None
    rows = "first:9,long:300000,burst:3:7:20,long:40,agent:2:500"
    flags = ("--url", f"{plain.url}/v1", "--rows", rows, "--vocab-size", 250, "--seconds", 1, "--json")
    result = run_moray("bench", "serving", *flags, status=1)
    assert "moray: error: row long:300000: /v1/completions answered 400" in result.stderr
    first, burst, long, agent = map(json.loads, result.stdout.splitlines())
    assert [row["requests"] for row in (first, burst, long)] == [20, 3, 1]
    for row, tokens in ((first, 20), (burst, 21), (long, 256)):
        assert tokens / row["tok_s"] == pytest.approx(row["seconds"], abs=0.001, rel=0.01)
    assert (agent["model"], agent["row"], agent["seconds"]) == ("tiny", "agent:2:500", 1)
    assert len(plain.replica.prompt) >= 800


@asynccontextmanager
async def plain_server(*events):
    """Behind a path and a key. Its lines end in CRLF, and are written three bytes at a time.

    It drops the first request, as a server does that has just closed the connection.
    """
    requests = itertools.count()

    async def complete(request):
        assert request.headers["Authorization"] == "Bearer secret"
        response = web.StreamResponse()
        if not next(requests):
            request.transport.close()
            return response
        await response.prepare(request)
        text = (
            "".join(f": ping\r\ndata:{json.dumps(event)}\r\n\r\n" for event in events)
            + "data: [DONE]\r\n\r\n"
        )
        for at in range(0, len(text), 3):
            await response.write(text[at : at + 3].encode())
            await asyncio.sleep(0)
        return response

    async def models(_):
        return web.Response(text="<html>")

    application = web.Application()
    application.add_routes([web.post("/llm/v1/completions", complete), web.get("/llm/v1/models", models)])
    async with (
        TestServer(application) as server,
        open_session(str(server.make_url("/llm")), "secret") as session,
    ):
        yield session


def ask_plain_server(*events):
    async def run():
        async with plain_server(*events) as session:
            return await ask(session, "m", [1], 3, with_ids=True)

    return asyncio.run(run())


def chunk(text, reason=None):
    return {"choices": [{"text": text, "finish_reason": reason}], "usage": None}


def test_a_server_needs_none_of_vllms_extensions_but_ignore_eos():
    usage = {"choices": [], "usage": {"completion_tokens": 3}}
    reply = ask_plain_server(chunk("ab"), chunk(""), chunk("cdé"), chunk("", "length"), usage)
    assert (sum(reply.arrivals.values()), reply.tokens, reply.token_ids, reply.cached_tokens) == (
        6,
        3,
        [],
        None,
    )


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ({"usage": {"completion_tokens": 1}}, "gave 1 tokens instead of 3.*ignore_eos"),
        (chunk("", "length"), "no count of tokens.*include_usage"),
        ({"error": {"message": "a rank died"}}, "a rank died"),
        ({"choices": ["text"]}, "not in OpenAI's format"),
    ],
)
def test_a_reply_that_comes_up_short_gives_no_figure(last, cause):
    with pytest.raises(GenerationFailed, match=cause):
        ask_plain_server(chunk("a"), last)


def test_a_page_that_is_no_list_of_models_says_so():
    async def run():
        async with plain_server() as session:
            await first_model(session)

    with pytest.raises(GenerationFailed, match="not in OpenAI's format"):
        asyncio.run(run())


@pytest.mark.parametrize("url", ["localhost:8000", "http://", "http://localhost:port", "http://localhost?a"])
def test_a_bad_url_is_named(url):
    with pytest.raises(StartupError, match="--url is"):
        open_session(url, None)


@pytest.mark.parametrize("rows", ["chat", "chat:0", "chat:8:1", "talk:8", "burst:99999", "first:1,"])
def test_a_bad_row_is_refused_with_the_flag(rows, capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args(["bench", "serving", "--rows", rows])
    assert "argument --rows: " in capsys.readouterr().err
