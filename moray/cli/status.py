import argparse
import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import grpc
from google.protobuf.json_format import MessageToDict
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from moray import MorayError
from moray._channel import open_channel, with_key
from moray._client import DEFAULT_ADDRESS
from moray._messages import moray_errors
from moray_protos import cluster_pb2 as pb
from moray_protos.cluster_pb2_grpc import ClusterStub

HELP = "Show a running server's replicas, ranks, kernels, load and cache use."

CALL_SECONDS = 30
_WATCH_SECONDS = 1
_COLOURS = {"ready": "green", "restarting": "red"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_address_flag(parser)
    parser.add_argument("--api-key", metavar="KEY", help="Default: MORAY_API_KEY.")
    parser.add_argument("--watch", action="store_true", help="Refresh every second, until interrupted.")
    parser.add_argument("--json", action="store_true", help="Print an object a line instead of a table.")


def add_address_flag(parser: argparse.ArgumentParser) -> None:
    text = f"The server's URL, or its gRPC address, after grpcs:// for TLS. Default: {DEFAULT_ADDRESS}."
    parser.add_argument("--server", default=DEFAULT_ADDRESS, metavar="ADDRESS", help=text)


@asynccontextmanager
async def cluster_at(address: str, key: str | None) -> AsyncIterator[ClusterStub]:
    async with open_channel(grpc.aio, address) as channel:
        yield ClusterStub(with_key(channel, key))


async def status_of(cluster: ClusterStub) -> pb.ClusterStatus:
    with moray_errors():
        return await cluster.GetStatus(pb.GetStatusRequest(), timeout=CALL_SECONDS)


async def run(arguments: argparse.Namespace) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 200  # A log or a pipe has no edge to wrap at.
    async with cluster_at(arguments.server, arguments.api_key) as cluster:
        status = await status_of(cluster)
        if arguments.watch and console.is_terminal and not arguments.json:
            with Live(_render(status), console=console) as live:
                await _watch(cluster, lambda news: live.update(_render(news)))
            return
        _print(console, status, arguments.json)
        if arguments.watch:
            await _watch(cluster, lambda news: _print(console, news, arguments.json))


async def _watch(cluster: ClusterStub, show: Callable[[pb.ClusterStatus | MorayError], None]) -> None:
    """Until interrupted. It carries on through a restart of the server."""
    with suppress(asyncio.CancelledError):
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            try:
                show(await status_of(cluster))
            except MorayError as error:
                show(error)


def _print(console: Console, status: pb.ClusterStatus | MorayError, as_json: bool) -> None:
    if not as_json:
        console.print(_render(status))
    elif isinstance(status, MorayError):
        print(json.dumps({"error": str(status)}), flush=True)
    else:
        fields = MessageToDict(
            status, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
        print(json.dumps(fields), flush=True)


def _render(status: pb.ClusterStatus | MorayError) -> RenderableType:
    if isinstance(status, MorayError):
        return Text(str(status), "red")
    ready = sum(replica.state == "ready" for replica in status.replicas)
    summary = f"{status.model}: {ready} of {status.wanted_replicas} replicas ready"
    summary += f", {status.open_requests} open requests"
    summary += f", {status.held_requests} waiting for a replica" if status.held_requests else ""
    summary += ", stopping" if status.stopping else ""
    summary += f", checkpoint {status.checkpoint:.12}" if status.checkpoint else ""
    summary += ", reloading" if status.reload_state in ("fetching", "replacing") else ""
    columns = ("replica", "state", "restarts", "running", "waiting", "slots", "KV cache", "prefix hits")
    replicas = Table(*columns, box=None, pad_edge=False)
    ranks = Table("replica", "rank", "node", "pid", "card", box=None, pad_edge=False)
    notes = [Text(f"the last reload failed: {status.reload_failure}", "red")] if status.reload_failure else []
    for replica in status.replicas:
        state = Text(replica.state, _COLOURS.get(replica.state, "yellow"))
        replicas.add_row(str(replica.number), state, str(replica.restarts), *_load(replica))
        for index, rank in enumerate(replica.ranks):
            card = f"{rank.card} (GPU {rank.gpu})" if rank.gpu else rank.card
            ranks.add_row(str(replica.number), str(index), Text(rank.node), str(rank.pid), Text(card))
        if replica.checkpoint != status.checkpoint:
            notes.append(Text(f"replica {replica.number}: checkpoint {replica.checkpoint:.12}"))
        kernels = ", ".join(f"{operation}={kernel}" for operation, kernel in sorted(replica.kernels.items()))
        if note := replica.detail or (kernels and f"kernels: {kernels}"):
            notes.append(Text(f"replica {replica.number}: {note}"))
        if replica.speculation:
            so_far = (
                f"; acceptance length {replica.acceptance_length:.2f}" if replica.acceptance_length else ""
            )
            notes.append(Text(f"replica {replica.number}: speculation: {replica.speculation}{so_far}"))
    return Group(Text(summary, "bold"), "", replicas, "", ranks, "", *notes)


def _load(replica: pb.ReplicaStatus) -> list[str]:
    if not replica.total_slots:
        return []
    return [
        str(replica.running_requests),
        str(replica.waiting_requests),
        f"{replica.used_slots}/{replica.total_slots}",
        f"{replica.used_pages / max(1, replica.total_pages):.0%}",
        f"{replica.prefix_hit_rate:.0%}",
    ]
