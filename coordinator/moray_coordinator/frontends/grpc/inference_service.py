"""The `moray.v1.Inference` service."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import grpc
from grpc.aio import ServicerContext

from moray_coordinator import __version__
from moray_coordinator.caller import trace_headers
from moray_coordinator.coordinator import Coordinator
from moray_coordinator.errors import GenerationFailed, InvalidRequest, Overloaded, RequestError, Unavailable
from moray_coordinator.frontends.grpc.inference_messages import prompt_from, request_from, response_from
from moray_coordinator.frontends.grpc.large_messages import Unparsed
from moray_coordinator.frontends.grpc.stream_writer import has_many_logprobs, send_stream
from moray_protos import inference_pb2 as pb

_STATUS_CODES = {
    InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Unavailable: grpc.StatusCode.UNAVAILABLE,
    GenerationFailed: grpc.StatusCode.INTERNAL,
}

_LARGE_BYTES = 2**14

_Read = TypeVar("_Read")
Handler = Callable[[Any, Any, ServicerContext], Awaitable[Any]]


def errors_as_status(handler: Handler) -> Handler:
    @functools.wraps(handler)
    async def handle(service: Any, message: Any, context: ServicerContext) -> Any:
        coordinator, status, refusal = service._coordinator, grpc.StatusCode.UNKNOWN, None
        if coordinator.metrics.watchers:
            trace_headers.set(dict(context.invocation_metadata() or ()))
        try:
            if isinstance(message, Unparsed):
                message = await asyncio.to_thread(message.parse)
            response = await handler(service, message, context)
            status = grpc.StatusCode.OK
            return response
        except asyncio.CancelledError:
            status = grpc.StatusCode.CANCELLED
            raise
        except RequestError as error:
            coordinator.metrics.count_failure(error)
            status, refusal = error.among(_STATUS_CODES), error
            await context.abort(status, str(error))
        finally:
            coordinator.calls.note(f"grpc/{handler.__name__}", status.name, refusal)

    vars(handle)["takes_unparsed"] = True
    return handle


async def read(translate: Callable[[Any], _Read], message: Any) -> _Read:
    is_large = message.ByteSize() > _LARGE_BYTES
    return await asyncio.to_thread(translate, message) if is_large else translate(message)


class InferenceService:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    @errors_as_status
    async def Generate(self, message: pb.GenerateRequest, context: ServicerContext) -> pb.GenerateResponse:
        with await self._coordinator.replies_to(await read(request_from, message)) as replies:
            chunks = await replies.wholes()

        def join() -> pb.GenerateResponse:
            first, *others = map(response_from, range(len(chunks)), chunks, replies.all)
            first.more_replies.extend(others)
            if message.return_prompt_token_ids:
                first.prompt_token_ids.extend(replies.all[0].request.prompt)
            return first

        return await asyncio.to_thread(join) if has_many_logprobs(*chunks) else join()

    @errors_as_status
    async def GenerateStream(self, message: pb.GenerateRequest, context: ServicerContext) -> None:
        with await self._coordinator.replies_to(await read(request_from, message)) as replies:
            await send_stream(replies, response_from, context.write)

    @errors_as_status
    async def Tokenize(self, message: pb.TokenizeRequest, context: ServicerContext) -> pb.TokenizeResponse:
        add_special_tokens = message.add_special_tokens or not message.HasField("add_special_tokens")
        ids = await self._coordinator.tokenize(await read(prompt_from, message), add_special_tokens)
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
        engine = {name: str(getattr(replica, name)) for name in settled} | dict(replica.kernels)
        return pb.ModelInfo(
            model=model.name,
            model_type=model.model_type,
            vocab_size=model.prompts.vocab_size,
            max_model_len=replica.max_model_len,
            max_num_seqs=replica.max_num_seqs,
            eos_token_ids=model.validator.eos_token_ids,
            has_tokenizer=model.tokenizer is not None,
            has_chat_template=model.template is not None,
            default_sampling=pb.Sampling(**model.validator.defaults),
            tensor_parallel_size=len(replica.cards),
            device=replica.cards[0],
            engine=engine | ({"speculation": replica.speculation} if replica.speculation else {}),
            version=__version__,
        )
