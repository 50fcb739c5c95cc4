"""What the log says of the traffic. No line holds a request's text."""

import asyncio
import re
import time
from typing import NoReturn

import structlog

from moray_coordinator.errors import InvalidRequest
from moray_coordinator.metrics import Metrics, Outcome
from moray_coordinator.replicas.pool import ReplicaPool
from moray_worker.contract.request import Request

log = structlog.get_logger()

THROUGHPUT_SECONDS = 10.0
_REFUSALS_IN_A_BURST = 50
_REFUSALS_A_SECOND = 1
# An error is for the client, and may quote its request: after a colon, in quotes, or on further lines.
_QUOTATION = re.compile(r"""(?:, but is|: |\n|(?<!\w)['"`]).*""", re.DOTALL)


def without_quotations(cause: object) -> str:
    """Of an error about a request's content. Others are the server's own words."""
    return (_QUOTATION.sub("", str(cause)).strip() if isinstance(cause, InvalidRequest) else str(cause))[:300]


class CallLog:
    """Counts every call, and logs those that are refused, within a limit."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._allowance = float(_REFUSALS_IN_A_BURST)
        self._last_refusal_at = time.monotonic()
        self._unlogged = 0

    def note(self, route: str, status: str, refusal: object = None, **about: str | None) -> None:
        self._metrics.calls[route, status] += 1
        if refusal is None:
            return
        now = time.monotonic()
        earned = (now - self._last_refusal_at) * _REFUSALS_A_SECOND
        self._allowance, self._last_refusal_at = min(self._allowance + earned, _REFUSALS_IN_A_BURST), now
        if self._allowance < 1:
            self._unlogged += 1
            return
        fields = {name: value[:200] for name, value in about.items() if value}
        skipped = {"unlogged_before": self._unlogged} if self._unlogged else {}
        cause = without_quotations(refusal)
        log.warning("call refused", route=route, status=status, cause=cause, **fields, **skipped)
        self._allowance, self._unlogged = self._allowance - 1, 0


class RequestLog:
    def began(self, request: Request) -> None:
        options = request.sampling.model_dump(include={"n", "temperature", "top_p", "top_k", "priority"})
        sizes = {"prompt_tokens": len(request.prompt), "max_tokens": request.max_tokens}
        log.info("request started", request_id=request.label, **sizes, **options)

    def ended(self, request: Request, outcome: Outcome) -> None:
        fields = {
            name: round(value, 4) if isinstance(value, float) else value
            for name, value in outcome._asdict().items()
        }
        log.info("request ended", request_id=request.label, **fields)


async def log_throughput(metrics: Metrics, pool: ReplicaPool) -> NoReturn:
    before = time.monotonic(), metrics.prompt_tokens, metrics.generation_tokens
    while True:
        await asyncio.sleep(THROUGHPUT_SECONDS)
        now = time.monotonic(), metrics.prompt_tokens, metrics.generation_tokens
        seconds, prompt, output = (later - earlier for later, earlier in zip(now, before, strict=True))
        before = now
        if not (prompt or output or pool.open_generations):
            continue
        beats = [link.watchdog.heartbeat for link in pool.connected]
        pages = sum(beat.total_pages for beat in beats)
        queries = sum(beat.prefix_cache_queries for beat in beats)
        log.info(
            "throughput",
            prompt_tok_s=round(prompt / seconds, 1),
            output_tok_s=round(output / seconds, 1),
            running=sum(beat.running for beat in beats),
            waiting=sum(beat.waiting for beat in beats) + len(pool.held),
            kv_cache_used=round((pages - sum(beat.free_pages for beat in beats)) / (pages or 1), 3),
            prefix_hit_rate=round(sum(beat.prefix_cache_hits for beat in beats) / (queries or 1), 3),
        )
