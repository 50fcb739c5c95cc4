"""Writes a request's grammar, and has a process of its own prove that it compiles."""

import asyncio
import hashlib
import os
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property

from moray_coordinator.chat.conversation import Conversation
from moray_coordinator.chat.dialect import Dialect
from moray_coordinator.chat.tool_schemas import Rigour, arguments_grammar, rigours_for
from moray_coordinator.errors import GenerationFailed, InvalidRequest
from moray_coordinator.text import grammar_check
from moray_coordinator.text.grammar import Constraint, GrammarBuilder
from moray_worker.contract.confinement import HEADER, TOO_DEAR, ForkServer, Frame

_MOST_CHECKS_AT_ONCE = 8
_LARGE_BYTES = 2**15
# Clients send the same few schemas again and again.
_MOST_REMEMBERED = 256
_MOST_REMEMBERED_BYTES = 2**17


class GrammarWriter:
    def __init__(self) -> None:
        # Small grammars have a queue of their own, so that they wait behind no large one.
        at_once = min(_MOST_CHECKS_AT_ONCE, len(os.sched_getaffinity(0)) + 1)
        self._turns = {is_large: asyncio.Semaphore(at_once) for is_large in (False, True)}
        self._verdicts: OrderedDict[bytes, Frame] = OrderedDict()  # The longest unused come first.

    async def write(
        self,
        field: str,
        constraint: Constraint | None,
        dialect: Dialect | None,
        chat: Conversation | None,
        prompt: Sequence[int],
    ) -> str:
        def draft(rigour: Rigour) -> bytes:
            builder = GrammarBuilder()
            answer = builder.constraint(constraint) if constraint else None
            if chat and dialect:
                # A whole reply is any reasoning, and then the answer or a call.
                calls = {tool.name: arguments_grammar(builder, tool, rigour) for tool in chat.callable_tools}
                answer = dialect.replies.frame(
                    builder, None if chat.must_call else answer, calls, chat, prompt
                )
            return builder.draft(answer or "").encode()

        for rigour in rigours_for(chat.callable_tools if chat else []):
            kind, _, text = await self._verdict_on(await asyncio.to_thread(draft, rigour))
            if kind == grammar_check.GRAMMAR:
                return text.decode()
        raise InvalidRequest(field, f"cannot be used: {text.decode()}")

    async def _verdict_on(self, draft: bytes) -> Frame:
        key = hashlib.sha256(draft).digest()
        try:
            verdict = self._verdicts.pop(key, None) or await self._check(draft)
        except (asyncio.IncompleteReadError, ConnectionError):
            if not self._forks.is_serving:
                raise GenerationFailed("the process that checks grammars failed; see the log") from None
            return Frame(grammar_check.PROBLEM, 0, TOO_DEAR.encode())
        if len(verdict.payload) <= _MOST_REMEMBERED_BYTES:
            self._verdicts[key] = verdict
            if len(self._verdicts) > _MOST_REMEMBERED:
                self._verdicts.popitem(last=False)
        return verdict

    async def _check(self, draft: bytes) -> Frame:
        """The job ends as soon as its caller has left."""
        async with self._turns[len(draft) > _LARGE_BYTES]:
            reader, writer = await asyncio.open_unix_connection(sock=self._forks.fork())
            try:
                writer.write(Frame(grammar_check.GRAMMAR, 0, draft).encode())
                kind, subject, length = HEADER.unpack(await reader.readexactly(HEADER.size))
                return Frame(kind, subject, await reader.readexactly(length))
            finally:
                writer.transport.abort()

    @cached_property
    def _forks(self) -> ForkServer:
        return ForkServer(grammar_check.__name__)
