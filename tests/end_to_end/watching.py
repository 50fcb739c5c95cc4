"""What the tests ask of a running server."""

import json

import grpc

from moray._channel import open_channel, with_key
from moray_protos import cluster_pb2
from moray_protos.cluster_pb2_grpc import ClusterStub
from tests.waiting import wait_until

GREEDY = {"temperature": 0, "ignore_eos": True}


def status_of(address, key=None):
    with open_channel(grpc, address) as channel:
        return ClusterStub(with_key(channel, key)).GetStatus(cluster_pb2.GetStatusRequest(), timeout=60)


def events_in(log, name):
    lines = [line for line in log.splitlines() if line.startswith("{") and line.endswith("}")]
    return [event for event in map(json.loads, lines) if event["event"] == name]


def wait_for_event(process, log, name):
    """The first such line in the file `log`."""

    def find():
        assert process.poll() is None, log.read_text()
        return events_in(log.read_text(), name)

    return wait_until(find, seconds=400)[0]


class Stream:
    """A greedy reply that has begun."""

    def __init__(self, client, prompt, count):
        self._chunks = client.stream(prompt, max_tokens=count, **GREEDY)
        self._tokens = next(self._chunks).token_ids

    def finish(self):
        return self._tokens + [token for chunk in self._chunks for token in chunk.token_ids]
