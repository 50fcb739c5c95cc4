"""All that a front end can ask for. Nothing behind this class knows which protocol was used."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from moray_coordinator.caller import own_cache_salt
from moray_coordinator.generation.pipeline import OutputPipeline
from moray_coordinator.generation.replies import Replies
from moray_coordinator.generation.reply import Reply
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
        if model.tokenizer and (eos_token_ids := model.validator.eos_token_ids):
            pool.tokenizer = Tokenizer(definition=model.tokenizer.definition, eos_token_ids=eos_token_ids)

    async def validate(self, request: Request) -> ValidRequest:
        valid = await self.model.validator.validate(request, self.pool.info.max_model_len)
        return replace(valid, cache_salt=own_cache_salt(valid.cache_salt))

    def reply_to(self, request: ValidRequest) -> Reply:
        tokenizer, token_bytes = self.model.tokenizer, None
        if tokenizer:
            token_bytes = tokenizer.token_bytes if request.skip_special_tokens else tokenizer.spelled_bytes
        pipeline = OutputPipeline(
            token_bytes,
            request.stop,
            request.stop_token_ids,
            parser=request.make_parser() if request.make_parser else None,
            min_tokens=request.min_tokens,
            keeps_stop=request.include_stop_str_in_output,
        )
        return Reply(request, self.pool, pipeline, self.metrics)

    def replies_to(self, *requests: ValidRequest) -> Replies:
        """The `n` samples of each request in turn. Each sample has the seed after the one before."""
        samples = [
            replace(request, seed=(request.seed + sample) % 2**64) if sample else request
            for request in requests
            for sample in range(request.n)
        ]
        return Replies([self.reply_to(sample) for sample in samples])

    async def tokenize(self, prompt: Prompt, add_special_tokens: bool) -> list[int]:
        return await self.model.validator.encode(prompt, add_special_tokens=add_special_tokens)

    async def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        tokenizer = self.model.validator.tokenizer_for("token_ids")
        ids = self.model.validator.checked_ids("token_ids", token_ids)
        return await asyncio.to_thread(tokenizer.decode, ids, skip_special_tokens)
