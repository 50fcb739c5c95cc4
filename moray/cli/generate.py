import argparse
import json
import sys

from moray._messages import Prompt
from moray.cli.talking import (
    add_talking_flags,
    connected_client,
    opening_messages,
    print_reply,
    sampling_from,
)
from moray_worker.contract.errors import StartupError, as_startup_error

HELP = "Print the reply to one prompt."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", metavar="PROMPT", help="A user's message, or - to read standard input.")
    parser.add_argument("--raw", action="store_true", help="Continue the text, with no chat template.")
    parser.add_argument(
        "--json", action="store_true", help="Print one object: text, token_ids, logprobs, finish_reason."
    )
    add_talking_flags(parser)


async def run(arguments: argparse.Namespace) -> None:
    if arguments.raw and arguments.system:
        raise StartupError("--system needs the chat template, so it cannot go with --raw")
    text = _read_standard_input() if arguments.prompt == "-" else arguments.prompt
    prompt: Prompt = (
        text if arguments.raw else [*opening_messages(arguments), {"role": "user", "content": text}]
    )
    sampling = sampling_from(arguments)
    async with connected_client(arguments) as client:
        if not arguments.raw and not (await client.model_info()).has_chat_template:
            raise StartupError("the model has no chat template; use --raw to continue the text")
        if not arguments.json:
            await print_reply(client, prompt, sampling, [])
            return
        sampling["logprobs"] = 0
        reply = await client.generate(prompt, **sampling)
        fields = ["text", "token_ids", "logprobs", "finish_reason"]
        fields += ["reasoning"] if reply.reasoning else []
        print(json.dumps({name: getattr(reply, name) for name in fields}), flush=True)


def _read_standard_input() -> str:
    with as_startup_error(UnicodeDecodeError, saying="standard input is not UTF-8"):
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n")
