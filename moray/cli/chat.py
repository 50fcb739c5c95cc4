import argparse
import asyncio
import sys

from moray import MorayError
from moray.cli.signals import until_ctrl_c
from moray.cli.talking import (
    add_talking_flags,
    connected_client,
    opening_messages,
    print_reply,
    sampling_from,
)
from moray_worker.contract.errors import StartupError

HELP = "Hold a conversation, a line a turn. Ctrl-C ends a reply, /clear starts afresh, and Ctrl-D leaves."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_talking_flags(parser)


async def run(arguments: argparse.Namespace) -> None:
    async with connected_client(arguments) as client:
        if not (await client.model_info()).has_chat_template:
            raise StartupError("the model has no chat template; use `moray generate --raw`")
        messages = opening_messages(arguments)
        while (line := await asyncio.to_thread(_read_line)) is not None:
            if line == "/clear":
                messages = opening_messages(arguments)
            elif line:
                asked = [*messages, {"role": "user", "content": line}]
                pieces: list[str] = []
                replying = print_reply(client, asked, sampling_from(arguments), pieces)
                try:
                    await (until_ctrl_c(replying) if sys.stdin.isatty() else replying)
                except MorayError as error:
                    if not sys.stdin.isatty():
                        raise
                    print(f"moray: error: {error}", file=sys.stderr)  # The conversation is kept.
                else:
                    messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]


def _read_line() -> str | None:
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    line = sys.stdin.readline()
    return line.removeprefix("\ufeff").strip() if line else None
