import argparse
import asyncio
import secrets
import sys
import time
from pathlib import Path

import structlog

from moray.cli.server_flags import add_server_flags, own_server, settings_from
from moray.offline.batch_files import Results, read_lines
from moray_coordinator.settings import ServerSettings
from moray_worker.contract.errors import StartupError, as_startup_error

HELP = "Answer a file of OpenAI's batch requests. Run it again to carry on after an interruption."

log = structlog.get_logger()

_CALLS_FOR_A_SLOT = 1.5  # So that a request is always waiting to take a slot that comes free.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for short, side, text in (("-i", "input", "A request a line."), ("-o", "output", "A result a line.")):
        parser.add_argument(short, f"--{side}-file", type=Path, required=True, metavar="FILE", help=text)
    add_server_flags(parser, positional_model=False)


async def run(arguments: argparse.Namespace) -> None:
    settings = settings_from(arguments, {"response_store_mib": 0})
    output = arguments.output_file
    next(read_lines(arguments.input_file), None)  # A mistyped name need not wait for the weights' hash.
    mark = await asyncio.to_thread(_mark_of, settings)
    with (
        as_startup_error(OSError, saying=f"cannot finish {output}"),
        Results(output, read_lines(arguments.input_file), mark) as results,
    ):
        if results.rows:
            log.info("resuming", rows=results.rows, lines=results.lines)
        if results.rows < results.lines:
            await _answer_the_rest(settings, arguments.input_file, results)
        results.put_in_order()


def _mark_of(settings: ServerSettings) -> str:
    """With no server, so that a refusal comes before any download or load."""
    from moray_coordinator.model import load_served_model
    from moray_coordinator.versions import model_mark
    from moray_worker.describe.metadata import inspect_checkpoint

    checkpoint = inspect_checkpoint(settings)
    return model_mark(settings, checkpoint, load_served_model(settings.model, checkpoint, settings))


async def _answer_the_rest(settings: ServerSettings, file: Path, results: Results) -> None:
    from tqdm import tqdm

    from moray.offline.batch import Batch
    from moray_coordinator.versions import model_mark

    key, done_before, shows_bar = secrets.token_hex(32), results.rows, sys.stderr.isatty()
    settings = settings.model_copy(update={"disable_log_stats": settings.disable_log_stats or shows_bar})
    async with own_server(settings, key) as server:
        mark = await asyncio.to_thread(model_mark, settings, server.checkpoint, server.coordinator.model)
        if mark != results.model_mark:
            raise StartupError(f"{settings.model} changed while the server started; run the command again")
        slots = server.coordinator.pool.info.max_num_seqs * settings.data_parallel_size
        started = time.monotonic()
        with tqdm(total=results.lines, initial=results.rows, desc="Lines", disable=not shows_bar) as bar:
            batch = Batch(results, bar.update)
            at_once = round(_CALLS_FOR_A_SLOT * slots)
            await batch.run(read_lines(file), server.http_url, key, at_once)
        log.info(
            "batch finished",
            rows=results.rows - done_before,
            errors=batch.errors,
            output_tokens=server.coordinator.metrics.generation_tokens,
            seconds=round(time.monotonic() - started, 3),
        )
