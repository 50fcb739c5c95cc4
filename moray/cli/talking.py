"""What `moray generate` and `moray chat` share: their flags, their connection and their printing."""

import argparse
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from moray import AsyncClient
from moray._messages import Prompt, Sampling
from moray.cli.server_flags import (
    add_server_address_flag,
    add_server_flags,
    own_server,
    running_server_address,
    settings_from,
)


def add_talking_flags(parser: argparse.ArgumentParser) -> None:
    add_server_address_flag(parser)
    parser.add_argument("--system", metavar="TEXT", help="A system message.")
    group = parser.add_argument_group("sampling", "Defaults come from the model's generation_config.json.")
    group.add_argument("--max-tokens", type=int, metavar="N", help="Most tokens in a reply.")
    group.add_argument("--temperature", type=float, metavar="T", help="0 picks the likeliest token.")
    group.add_argument("--top-k", type=int, metavar="K", help="Keep the K likeliest tokens.")
    group.add_argument("--top-p", type=float, metavar="P", help="Keep the likeliest tokens that add up to P.")
    group.add_argument("--min-p", type=float, metavar="P", help="Drop tokens under P times the likeliest.")
    group.add_argument("--seed", type=int, metavar="N", help="Makes the reply repeatable.")
    group.add_argument("--stop", action="append", metavar="TEXT", help="End before this text. Repeatable.")
    group.add_argument("--ignore-eos", action="store_true", help="Carry on past the model's end tokens.")
    add_server_flags(parser, positional_model=False)


def sampling_from(arguments: argparse.Namespace) -> Sampling:
    sampling: Any = {
        name: value for name, value in vars(arguments).items() if name in Sampling.__annotations__
    }
    return sampling


def opening_messages(arguments: argparse.Namespace) -> list[dict[str, str]]:
    return [{"role": "system", "content": arguments.system}] if arguments.system else []


@asynccontextmanager
async def connected_client(arguments: argparse.Namespace) -> AsyncIterator[AsyncClient]:
    async with AsyncExitStack() as stack:
        address = running_server_address(arguments)
        if address is None:
            address = (await stack.enter_async_context(own_server(settings_from(arguments)))).grpc_address
        yield await stack.enter_async_context(AsyncClient(address, api_key=arguments.api_key))


async def print_reply(client: AsyncClient, prompt: Prompt, sampling: Sampling, pieces: list[str]) -> None:
    """The answer also goes into `pieces`. Reasoning goes to standard error, so that it is not piped on."""
    reasoned = False
    try:
        async for chunk in client.stream(prompt, **sampling):
            print(chunk.reasoning, end="", file=sys.stderr, flush=True)
            reasoned = reasoned or bool(chunk.reasoning)
            if reasoned and chunk.text:
                print("\n", file=sys.stderr, flush=True)
                reasoned = False
            pieces.append(chunk.text)
            print(chunk.text, end="", flush=True)
    finally:
        if pieces:
            print(flush=True)
