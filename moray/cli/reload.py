import argparse
import asyncio
import os

from moray._messages import moray_errors
from moray.cli.scale import progress_of
from moray.cli.status import add_address_flag, cluster_at, status_of
from moray_protos import cluster_pb2 as pb
from moray_worker.contract.errors import StartupError

HELP = "Replace a running server's weights, one replica at a time. No request fails."

_CHECK_SECONDS = 600  # The server first fetches the model's config and tokenizer.
_POLL_SECONDS = 0.25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "A model that differs only in its weights. Default: the served one, read afresh."
    parser.add_argument("model", nargs="?", default="", metavar="MODEL", help=text)
    parser.add_argument("--revision", default="", help="A Hugging Face model's branch, tag or commit.")
    add_address_flag(parser)
    parser.add_argument("--admin-key", metavar="KEY", help="The server's. Default: MORAY_ADMIN_KEY.")
    parser.add_argument("--wait", action="store_true", help="Return only once it is done, or has failed.")


async def run(arguments: argparse.Namespace) -> None:
    # The server has a working folder of its own.
    model = os.path.abspath(arguments.model) if os.path.exists(arguments.model) else arguments.model
    request = pb.ReloadRequest(model=model, revision=arguments.revision)
    key = arguments.admin_key or os.environ.get("MORAY_ADMIN_KEY")
    async with cluster_at(arguments.server, key) as cluster:
        with moray_errors():
            status = await cluster.Reload(request, timeout=_CHECK_SECONDS)
        shown = None
        while status.reload_state in ("fetching", "replacing"):
            if (progress := f"{status.reload_state}: {progress_of(status)}") != shown:
                print(shown := progress, flush=True)
            if not arguments.wait:
                return
            await asyncio.sleep(_POLL_SECONDS)
            status = await status_of(cluster)
    if status.reload_state != "done":
        raise StartupError(f"the reload failed: {status.reload_failure or 'the server has been restarted'}")
    print(f"serving checkpoint {status.checkpoint:.12}")
