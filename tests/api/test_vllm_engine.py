"""vLLM's gRPC engine protocol, called as the SMG gateway calls it."""

import hashlib
import io
import zipfile

import grpc
import pytest
from smg_grpc_proto.generated import common_pb2, vllm_engine_pb2_grpc
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from tests.coordinator.harness import health_of
from tests.waiting import wait_until

PROMPT = [40, 41, 42]


def stub_for(server):
    return vllm_engine_pb2_grpc.VllmEngineStub(grpc.insecure_channel(server.address))


def generate(server, stream=False, **sampling):
    request = pb.GenerateRequest(
        request_id="a", tokenized={"input_ids": PROMPT}, sampling_params=sampling, stream=stream
    )
    return stub_for(server).Generate(request, timeout=300)


def test_it_gives_what_morays_own_service_gives(real):
    options = {"max_tokens": 5, "seed": 3, "n": 2, "logprobs": 2, "prompt_logprobs": 1, "ignore_eos": True}
    first = real.client.generate(PROMPT, **options)
    for stream in (False, True):
        messages = list(generate(real, stream, **options))
        for own in (first, *first.more_replies):
            chunks = [
                each.chunk for each in messages if each.HasField("chunk") and each.chunk.index == own.index
            ]
            [end] = [
                each.complete
                for each in messages
                if each.HasField("complete") and each.complete.index == own.index
            ]
            assert [token for chunk in chunks for token in chunk.token_ids] == (
                own.token_ids if stream else []
            )
            assert (end.output_ids, end.finish_reason, end.prompt_tokens) == (own.token_ids, "length", 3)
            assert list(end.output_logprobs.token_logprobs) == pytest.approx(own.logprobs, abs=1e-4)
            scores = [each.value for each in end.input_logprobs.token_logprobs[1:]]
            assert scores == pytest.approx(own.prompt_logprobs, abs=1e-4)


def test_stops_constraints_and_refusals(real):
    [message] = generate(real, regex="abcd", stop=["c"])
    assert (message.complete.finish_reason, message.complete.matched_stop_str) == ("stop", "c")
    for sampling in ({"structural_tag": "{}"}, {"logprobs": -1}, {"stop_token_ids": [323]}):
        with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
            list(generate(real, **sampling))


def test_abort_ends_the_call_and_frees_the_request(plain):
    plain.replica.script = None
    call = generate(plain, stream=True)
    next(call)
    stub_for(plain).Abort(pb.AbortRequest(request_ids=["unknown", "a"]))
    assert list(call)[-1].complete.finish_reason == "abort"
    wait_until(lambda: not plain.replica.running)


def test_what_the_gateway_asks_on_joining(real):
    stub = stub_for(real)
    assert stub.HealthCheck(pb.HealthCheckRequest()).healthy
    assert health_of(real.address, "vllm.grpc.engine.VllmEngine") == "SERVING"
    info = stub.GetModelInfo(pb.GetModelInfoRequest())
    assert (info.served_model_name, info.max_context_length, sorted(info.eos_token_ids)) == (
        "tiny",
        1024,
        [2, 4],
    )
    assert stub.GetServerInfo(pb.GetServerInfoRequest()).max_num_seqs == 8
    assert stub.GetLoads(pb.GetLoadsRequest()).loads[0].max_running_requests == 8
    chunks = list(stub.GetTokenizer(common_pb2.GetTokenizerRequest()))
    archive = b"".join(chunk.data for chunk in chunks)
    assert chunks[-1].sha256 == hashlib.sha256(archive).hexdigest()
    assert (
        zipfile.ZipFile(io.BytesIO(archive)).read("tokenizer.json")
        == (real.folder / "tokenizer.json").read_bytes()
    )
