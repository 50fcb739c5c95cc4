import argparse
import asyncio
from collections.abc import Sequence
from functools import partial

from moray.bench.kernels import MODELS, OPS

HELP = "Time the GPU kernels beside the card's floor."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, known in (("--ops", OPS), ("--models", MODELS)):
        text = f"Any of {', '.join(known)}. Default: all."
        parser.add_argument(flag, type=partial(_some_of, known), default=known, metavar="A[,B]", help=text)
    parser.add_argument("--json", action="store_true", help="Print an object a line instead of a table.")


def _some_of(known: Sequence[str], text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if unknown := [name for name in names if name not in known]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
    return names


async def run(arguments: argparse.Namespace) -> None:
    from moray.bench.kernels import run as kernels

    await asyncio.to_thread(kernels.run, arguments.ops, arguments.models, arguments.json)
