import argparse
import asyncio
import json
import re
import shlex
from typing import TYPE_CHECKING, Any

from moray.cli.server_flags import add_server_flags, settings_from
from moray_coordinator.settings import ServerSettings, flag_of
from moray_worker.contract.errors import StartupError, as_startup_error
from moray_worker.contract.settings import EngineSettings

if TYPE_CHECKING:
    from moray_worker.startup.sizing import MemoryPlan

HELP = "Say whether a model fits, and with which flags, before any weight is read."

_UNITS = {"": 2**30, "g": 2**30, "gib": 2**30, "gb": 10**9, "m": 2**20, "mib": 2**20, "mb": 10**6}
_SIZES = (1, 2, 4, 8)
_LENGTHS = (2048, 8192, 32768, 131072)
_USEFUL_LENGTH = 8192
# Flags that are given are kept or refused, so they leave room for the working memory's estimate to be low.
_SAFE_SHARE = 0.9
# Key: heading, unit.
_SIZE_LINES = {
    "usable_bytes": ("usable memory, GiB", 2**30),
    "weight_bytes": ("weights, GiB", 2**30),
    "working_bytes": ("working (estimate), GiB", 2**30),
    "cache_bytes": ("left for caches, GiB", 2**30),
    "state_bytes_per_sequence": ("state a sequence, MiB", 2**20),
    "kv_bytes_per_token": ("KV a token, KiB", 2**10),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "Each card's memory, such as 24GiB. Default: this machine's cards, or its CPU if it has none."
    parser.add_argument("--gpu-memory", type=_memory_size, metavar="SIZE", help=text)
    parser.add_argument("--json", action="store_true", help="Print one object instead of a table.")
    add_server_flags(parser, positional_model=True)


def _memory_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([a-z]*)", text.strip().lower())
    if not match or match[2] not in _UNITS or not (size := int(float(match[1]) * _UNITS[match[2]])):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 24GiB, 80GB or 8192MiB")
    return size


async def run(arguments: argparse.Namespace) -> None:
    report = await asyncio.to_thread(make_report, settings_from(arguments), arguments.gpu_memory)
    print(json.dumps(report) if arguments.json else format_report(report), flush=True)
    if report["command"] is None:
        last = next(
            (entry for entry in reversed(report["plans"]) if "sequences" in entry), report["plans"][0]
        )
        raise StartupError(f"{report['model']} cannot be served: {last['refusal']}")


def make_report(settings: ServerSettings, card_bytes: int | None) -> dict[str, Any]:
    import torch

    from moray_coordinator.model import load_served_model
    from moray_kernels import KernelError, check_gpu_limits
    from moray_worker.describe.metadata import open_model
    from moray_worker.startup.loading import open_weights
    from moray_worker.startup.sizing import plan_memory
    from moray_worker.startup.start import kernel_options

    checkpoint = open_model(settings, weights=False)
    if checkpoint.gguf or settings.tokenizer or (checkpoint.folder / "tokenizer.json").exists():
        load_served_model(settings.model, checkpoint, settings)  # For its refusals.
    hardware, card_bytes, most_ranks = _hardware(settings, card_bytes)
    with as_startup_error(KernelError):
        options = kernel_options(settings, checkpoint, torch.device("cuda" if card_bytes else "cpu"))
    has_files = settings.load_format != "dummy" and checkpoint.has_weight_files()
    longest = settings.max_model_len or checkpoint.max_positions
    lengths = [*(length for length in _LENGTHS if length < longest), longest]
    sizes = [size for size in _SIZES if size <= most_ranks]
    if "tensor_parallel_size" in settings.model_fields_set:
        sizes = [settings.tensor_parallel_size]

    entries: list[dict[str, Any]] = []
    for size in sizes:
        entries.append({"tensor_parallel_size": size})
        try:
            _, shards = open_weights(checkpoint, size, options, dummy=not has_files)
            plan = plan_memory(checkpoint, settings, options, size, card_bytes, shards)
            entries[-1] |= _figures(plan, lengths)
            if card_bytes:
                check_gpu_limits((shape for shard in shards for shape in shard.shapes()), options)
            entries[-1]["flags"] = _flags(plan)
        except (StartupError, KernelError) as error:
            entries[-1]["refusal"] = str(error)
    fitting = [entry for entry in entries if "flags" in entry]
    useful = [entry for entry in fitting if entry["flags"]["max_model_len"] >= min(longest, _USEFUL_LENGTH)]
    command = _command(settings, (useful or fitting[::-1])[0]["flags"]) if fitting else None
    report = {"model": settings.model, "hardware": hardware, "plans": entries, "command": command}
    could_draft = bool(command) and not settings.speculative_config and settings.load_format != "dummy"
    return report | {"unused_mtp_head": could_draft and checkpoint.has_mtp_head()}


def _hardware(settings: ServerSettings, card_bytes: int | None) -> tuple[str, int | None, int]:
    """Its description, each card's bytes, and the most ranks."""
    import torch

    if card_bytes and settings.device == "cpu":
        raise StartupError("--gpu-memory cannot go with --device cpu")
    if card_bytes:
        return f"cards of {card_bytes / 2**30:.1f} GiB", card_bytes, max(_SIZES)
    count = 0 if settings.device == "cpu" else torch.cuda.device_count()
    if not count:
        if settings.device == "cuda":
            raise StartupError("this machine has no GPU, so name a card's size: --gpu-memory 24GiB")
        return "this machine's CPU (--gpu-memory 24GiB plans for a card)", None, 1
    card = min(map(torch.cuda.get_device_properties, range(count)), key=lambda card: card.total_memory)
    return f"{count} x {card.name}, {card.total_memory / 2**30:.1f} GiB", card.total_memory, count


def _figures(plan: "MemoryPlan", lengths: list[int]) -> dict[str, Any]:
    from moray_worker.scheduling.pools import PAGE_TOKENS

    return {
        "usable_bytes": plan.usable_bytes,
        "weight_bytes": plan.weight_bytes,
        "working_bytes": plan.working_bytes,
        "cache_bytes": max(plan.cache_bytes, 0),
        "state_bytes_per_sequence": plan.slot_bytes,
        "kv_bytes_per_token": plan.page_bytes // PAGE_TOKENS,
        "sequences": {length: plan.sequences_of(length) for length in lengths},
    }


def _flags(plan: "MemoryPlan") -> dict[str, int]:
    if plan.cache_bytes <= 0:
        short = -plan.cache_bytes / 2**30
        cause = f"the weights and working memory need {short:.2f} GiB more than is usable"
        if plan.weight_bytes < plan.usable_bytes:
            cause += "; try a lower --max-num-seqs and --max-num-batched-tokens, "
            cause += "or a higher --gpu-memory-utilization"
        raise StartupError(cause)
    limits, settings = plan.limits(), plan.settings
    length, sequences = limits.max_model_len, limits.slots
    if not settings.max_model_len and length < plan.wanted.max_model_len:
        length = 1 << int(length * _SAFE_SHARE).bit_length() - 1
    if not settings.max_num_seqs and sequences < plan.wanted.slots:
        sequences = max(1, int(sequences * _SAFE_SHARE))
    return {"tensor_parallel_size": plan.size, "max_model_len": length, "max_num_seqs": sequences}


def _command(settings: ServerSettings, flags: dict[str, int]) -> str:
    others = set(EngineSettings.model_fields) - {"model", *flags}
    given = settings.model_dump(include=others, exclude_defaults=True)
    words = ["moray", "serve", settings.model]
    for name, value in (given | flags).items():
        if isinstance(value, bool):
            words.append(flag_of(name if value else f"no_{name}"))
        else:
            words += [flag_of(name), json.dumps(value) if isinstance(value, dict) else str(value)]
    return shlex.join(words)


def format_report(report: dict[str, Any]) -> str:
    entries = [entry for entry in report["plans"] if "sequences" in entry]
    table = [("--tensor-parallel-size", [str(entry["tensor_parallel_size"]) for entry in entries])]
    for key, (heading, unit) in _SIZE_LINES.items():
        table.append((heading, [f"{entry[key] / unit:,.2f}" for entry in entries]))
    for length in entries[0]["sequences"] if entries else ():
        table.append((f"sequences of {length:,}", [f"{entry['sequences'][length]:,}" for entry in entries]))
    lines = [f"{report['model']} on {report['hardware']}. Sizes are for each rank.", ""]
    if entries:
        lines += [heading.ljust(26) + "".join(cell.rjust(10) for cell in cells) for heading, cells in table]
        lines.append("")
    for entry in report["plans"]:
        if "refusal" in entry:
            lines.append(f"Not at --tensor-parallel-size {entry['tensor_parallel_size']}: {entry['refusal']}")
    if report["unused_mtp_head"]:
        lines.append("It has an MTP head, which is not counted. --speculative-config can use it.")
    if report["command"]:
        lines.append(f"Use: {report['command']}")
    return "\n".join(lines)
