"""All that a front end can ask for. Nothing behind this class knows which protocol was used."""

import asyncio
from collections.abc import Sequence

from moray_coordinator.activity import CallLog
from moray_coordinator.generation.pipeline import OutputPipeline
from moray_coordinator.generation.reply import Replies, Reply
from moray_coordinator.generation.request import Prompt, Request, ValidRequest
from moray_coordinator.metrics import Metrics
from moray_coordinator.model import ServedModel
from moray_coordinator.replicas.pool import ReplicaPool
from moray_protos.replica_pb2 import Tokenizer


class Coordinator:
    def __init__(self, model: ServedModel, pool: ReplicaPool) -> None:
        self.model = model
        self.pool = pool
        self.metrics = Metrics(model.name, pool)
        self.calls = CallLog(self.metrics)
        self.grpc_port: int | None = None  # As clients reach it.
        if model.tokenizer and (eos_token_ids := model.validator.eos_token_ids):
            pool.tokenizer = Tokenizer(definition=model.tokenizer.definition, eos_token_ids=eos_token_ids)

    async def replies_to(self, request: Request) -> Replies:
        """Validates it. Nothing is submitted until the result is entered."""
        samples = await self.model.validator.validate(request, self.pool.info.max_model_len)
        return Replies([Reply(each, self.pool, self._pipeline_for(each), self.metrics) for each in samples])

    async def tokenize(self, prompt: Prompt, add_special_tokens: bool) -> list[int]:
        return await asyncio.to_thread(self.model.prompts.encode, prompt, add_special_tokens)

    async def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        return await asyncio.to_thread(self.model.prompts.decode, token_ids, skip_special_tokens)

    def _pipeline_for(self, request: ValidRequest) -> OutputPipeline:
        tokenizer, sampling, token_bytes = self.model.tokenizer, request.sampling, None
        if tokenizer:
            token_bytes = tokenizer.token_bytes if sampling.skip_special_tokens else tokenizer.spelled_bytes
        parser = request.make_parser() if request.make_parser else None
        return OutputPipeline(token_bytes, sampling, frozenset(request.stop_token_ids), parser)
