"""What an operator sees of the traffic: log lines, counts and traces."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
import requests
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

import moray
from moray_coordinator import activity
from moray_worker.contract.logs import configure_logging
from tests.coordinator.fake_fleet import FakeFleet
from tests.end_to_end.watching import events_in
from tests.waiting import wait_until

SECRET = "hunter2"


@pytest.fixture
def log(capsys):
    configure_logging("info", readable=False)
    lines = []
    return lambda: (lines.append(capsys.readouterr().err), "".join(lines))[1]


def complete(server, key="k", headers=None, **body):
    headers = {"Authorization": f"Bearer {key}"} | (headers or {})
    return requests.post(f"{server.url}/v1/completions", json={"prompt": SECRET} | body, headers=headers)


def samples_of(server):
    families = text_string_to_metric_families(requests.get(f"{server.url}/metrics").text)
    return [sample for family in families for sample in family.samples]


def test_requests_and_refusals_are_logged_and_counted_without_their_text(folder, log):
    with FakeFleet(folder, api_key="k", enable_log_requests=True) as server:
        complete(server, max_tokens=3, stop=f"no {SECRET}", cache_salt=SECRET, request_id="first")
        for bad in ({"top_p": SECRET}, {"guided_regex": f"({SECRET}"}, {"guided_grammar": f"a: {SECRET}"}):
            assert complete(server, **bad).status_code == 400
        complete(server, key=SECRET)
        requests.get(f"{server.url}/absent", headers={"Authorization": "Bearer k"})
        with pytest.raises(moray.MorayError):
            server.client.generate(SECRET, top_p=7)
        with pytest.raises(moray.MorayError), moray.Client(server.address, api_key=SECRET) as stranger:
            stranger.model_info()
        calls = {
            (each.labels["route"], each.labels["status"]): each.value
            for each in samples_of(server)
            if each.name == "moray:calls_total"
        }
    assert calls == {
        ("/v1/completions", "200"): 1,
        ("/v1/completions", "400"): 3,
        ("/v1/completions", "401"): 1,
        ("other", "404"): 1,
        ("grpc/Generate", "INVALID_ARGUMENT"): 1,
        ("grpc", "UNAUTHENTICATED"): 1,
    }
    refusals, [ended] = events_in(log(), "call refused"), events_in(log(), "request ended")
    assert len(refusals) == 7 and refusals[0]["cause"].startswith("top_p must be")
    assert (ended["request_id"], ended["tokens"], ended["reason"]) == ("first", 3, "length")
    assert SECRET not in log()


def test_a_flood_of_refusals_is_limited_and_the_next_line_counts_the_rest(log, monkeypatch):
    counts, now = SimpleNamespace(calls=Counter()), [0.0]
    monkeypatch.setattr(activity, "time", SimpleNamespace(monotonic=lambda: now[0]))
    calls = activity.CallLog(counts)
    for _ in range(1000):
        calls.note("/", "401", "no key")
    now[0] += 1
    calls.note("/", "401", "no key")
    lines = events_in(log(), "call refused")
    assert (len(lines), lines[-1]["unlogged_before"], counts.calls["/", "401"]) == (51, 950, 1001)


def test_throughput_is_logged_only_while_busy(folder, log, monkeypatch):
    monkeypatch.setattr(activity, "THROUGHPUT_SECONDS", 0.02)
    with FakeFleet(folder) as server:
        wait_until(lambda: server.pool.links[0].watchdog.heartbeat.total_slots)
        assert not events_in(log(), "throughput")
        complete(server, max_tokens=100)
    lines = events_in(log(), "throughput")
    assert any(line["running"] == 1 and line["output_tok_s"] > 0 for line in lines)
    assert not events_in(log(), "request ended")


def test_histograms_have_vllms_bounds(folder):
    """Each as its count, lowest and highest in vLLM 0.36, for a context of 16,384."""
    expected = {
        "time_to_first_token_seconds": (22, 0.001, 2560),
        "inter_token_latency_seconds": (19, 0.01, 80),
        "request_inference_time_seconds": (21, 0.3, 7680),
        "iteration_tokens_total": (13, 1, 16384),
        "request_params_n": (5, 1, 20),
        "request_params_max_tokens": (13, 1, 10000),
    }
    with FakeFleet(folder) as server:
        complete(server, prompt=[[7, 8], [9]], n=3, max_tokens=5)
        samples = samples_of(server)
    for name, shape in expected.items():
        *bounds, _ = [float(each.labels["le"]) for each in samples if each.name == f"vllm:{name}_bucket"]
        assert (len(bounds), bounds[0], bounds[-1]) == shape
    sums = {each.name.removeprefix("vllm:request_"): each.value for each in samples}
    names = ("params_n", "max_num_generation_tokens", "params_max_tokens", "prefill_kv_computed_tokens")
    assert [sums[f"{name}_sum"] for name in names] == [6, 10, 30, 9]


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        self.spans += [span for each in request.resource_spans for span in each.scope_spans[0].spans]
        return trace_service_pb2.ExportTraceServiceResponse()


def test_each_reply_is_a_span_in_its_callers_trace(folder):
    collector, listener = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, listener)
    port, trace, parent = listener.add_insecure_port("127.0.0.1:0"), "ab" * 16, "cd" * 8
    listener.start()
    with FakeFleet(folder, otlp_traces_endpoint=f"grpc://127.0.0.1:{port}") as server:
        complete(server, headers={"traceparent": f"00-{trace}-{parent}-01"}, max_tokens=4)
        server.client.generate(SECRET, max_tokens=2)
    listener.stop(None)
    child, root = collector.spans
    assert (child.trace_id.hex(), child.parent_span_id.hex(), root.parent_span_id) == (trace, parent, b"")
    values = {each.key: each.value for each in child.attributes}
    assert values["gen_ai.usage.completion_tokens"].int_value == 4
    assert SECRET not in str(collector.spans)


@pytest.mark.parametrize(("policy", "sent"), [("fcfs", 0), ("priority", -3)])
def test_a_priority_reaches_the_replica_only_under_its_policy(folder, policy, sent):
    with FakeFleet(folder, scheduling_policy=policy) as server:
        for ask in (
            lambda: complete(server, priority=-3),
            lambda: server.client.generate("A", priority=-3, max_tokens=1),
        ):
            ask()
            assert server.replicas[0].last_submission.sampling.priority == sent
