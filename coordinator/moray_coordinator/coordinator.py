"""All that a front end can ask for. Nothing behind this class knows which protocol was used."""

import asyncio
from collections.abc import Sequence

from moray_coordinator.metrics import Metrics
from moray_coordinator.model import ServedModel
from moray_coordinator.replicas.pool import ReplicaPool
from moray_coordinator.reply import Reply
from moray_coordinator.requests import Prompt, Request, ValidRequest
from moray_coordinator.text.pipeline import OutputPipeline


class Coordinator:
    def __init__(self, model: ServedModel, pool: ReplicaPool) -> None:
        self.model = model
        self.pool = pool
        self.metrics = Metrics(model.name, pool)

    async def validate(self, request: Request) -> ValidRequest:
        return await self.model.validator.validate(request, self.pool.info.max_model_len)

    def reply_to(self, request: ValidRequest) -> Reply:
        token_bytes = self.model.tokenizer.token_bytes if self.model.tokenizer else None
        return Reply(request, self.pool, OutputPipeline(token_bytes, request.stop, request.stop_token_ids))

    async def tokenize(self, prompt: Prompt, add_special_tokens: bool) -> list[int]:
        return await self.model.validator.encode(prompt, add_special_tokens=add_special_tokens)

    async def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        tokenizer = self.model.validator.tokenizer_for("token_ids")
        ids = self.model.validator.checked_ids("token_ids", token_ids)
        return await asyncio.to_thread(tokenizer.decode, ids, skip_special_tokens)
