"""The `moray.v1.Inference` service."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc.aio import ServicerContext

from moray_coordinator import __version__
from moray_coordinator.coordinator import Coordinator
from moray_coordinator.errors import GenerationFailed, InvalidRequest, Overloaded, RequestError, Unavailable
from moray_coordinator.reply import Reply
from moray_coordinator.requests import Chat, Chunk, Prompt, Request
from moray_protos import inference_pb2 as pb

_STATUS_CODES = {
    InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Unavailable: grpc.StatusCode.UNAVAILABLE,
    GenerationFailed: grpc.StatusCode.INTERNAL,
}
_FINISH_REASONS = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}

Handler = Callable[[Any, Any, ServicerContext], Awaitable[Any]]


def errors_as_status(handler: Handler) -> Handler:
    @functools.wraps(handler)
    async def handle(service: Any, message: Any, context: ServicerContext) -> Any:
        try:
            return await handler(service, message, context)
        except RequestError as error:
            await context.abort(_STATUS_CODES[type(error)], str(error))

    return handle


class InferenceService:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    @errors_as_status
    async def Generate(self, message: pb.GenerateRequest, context: ServicerContext) -> pb.GenerateResponse:
        request = await self._coordinator.validate(_request(message))
        with self._coordinator.reply_to(request) as reply:
            return _response(await reply.whole(), reply)

    @errors_as_status
    async def GenerateStream(self, message: pb.GenerateRequest, context: ServicerContext) -> None:
        request = await self._coordinator.validate(_request(message))
        with self._coordinator.reply_to(request) as reply:
            async for chunk in reply:
                await context.write(_response(chunk, reply))

    @errors_as_status
    async def Tokenize(self, message: pb.TokenizeRequest, context: ServicerContext) -> pb.TokenizeResponse:
        add_special_tokens = message.add_special_tokens or not message.HasField("add_special_tokens")
        ids = await self._coordinator.tokenize(_prompt(message), add_special_tokens)
        return pb.TokenizeResponse(token_ids=ids)

    @errors_as_status
    async def Detokenize(
        self, message: pb.DetokenizeRequest, context: ServicerContext
    ) -> pb.DetokenizeResponse:
        text = await self._coordinator.detokenize(message.token_ids, message.skip_special_tokens)
        return pb.DetokenizeResponse(text=text)

    @errors_as_status
    async def GetModelInfo(self, message: pb.GetModelInfoRequest, context: ServicerContext) -> pb.ModelInfo:
        model, replica = self._coordinator.model, self._coordinator.pool.info
        settled = ("dtype", "kv_cache_dtype", "mamba_ssm_cache_dtype", "kv_cache_tokens", "weight_bytes")
        return pb.ModelInfo(
            model=model.name,
            model_type=model.model_type,
            vocab_size=model.validator.vocab_size,
            max_model_len=replica.max_model_len,
            max_num_seqs=replica.max_num_seqs,
            eos_token_ids=model.validator.eos_token_ids,
            has_tokenizer=model.tokenizer is not None,
            has_chat_template=model.template is not None,
            default_sampling=pb.Sampling(**model.validator.defaults),
            tensor_parallel_size=len(replica.cards),
            device=replica.cards[0],
            engine={name: str(getattr(replica, name)) for name in settled} | dict(replica.kernels),
            version=__version__,
        )


def _prompt(message: Any) -> Prompt:
    match message.WhichOneof("prompt"):
        case "text":
            return message.text
        case "tokens":
            return message.tokens.ids
        case "chat":
            return Chat([{"role": each.role, "content": each.content} for each in message.chat.messages])
    raise InvalidRequest("prompt", "is missing")


def _request(message: pb.GenerateRequest) -> Request:
    # Sampling's fields are named as Request's are, and only those that are set are listed.
    sampling = {field.name: value for field, value in message.sampling.ListFields()}
    return Request(_prompt(message), message.request_id, **sampling)


def _response(chunk: Chunk, reply: Reply) -> pb.GenerateResponse:
    response = pb.GenerateResponse(text=chunk.text, token_ids=chunk.token_ids)
    for entry in chunk.logprobs:
        response.logprobs.append(entry.logprob)
        if reply.request.logprobs:
            response.top_logprobs.add(token_ids=entry.top_token_ids, logprobs=entry.top_logprobs)
    if chunk.finish_reason:
        response.finish_reason = _FINISH_REASONS[chunk.finish_reason]
        response.usage.prompt_tokens = len(reply.request.prompt)
        response.usage.completion_tokens = reply.completion_tokens
        response.usage.cached_tokens = reply.cached_tokens
        response.request_id = reply.request.request_id
    return response
