"""Estimate a tensor-parallel decode step on one GPU: rank 0's measured step, plus the collectives' cost.

    python -m benchmarks.one_rank MODEL --load-format dummy --routing uniform -tp 2 --rows 1,32,512

It takes `moray serve`'s flags. Rank 0 holds its own shard and runs alone, and its collectives are only
counted. Each is then charged a latency, and its traffic in a ring at a bandwidth. Both are assumptions.
With the GPUs at hand, measure instead: `moray bench MODEL -tp 2 --rows 1,32,512 --at-context 1536`.
"""

import argparse
import sys
from unittest.mock import patch

from torch import Tensor

from benchmarks.report import report
from moray.cli.server_flags import add_server_flags, settings_from
from moray_worker.contract.errors import StartupError
from moray_worker.execution.engine import Engine
from moray_worker.execution.timing import TimingError, time_decode
from moray_worker.layers.collectives import Group
from moray_worker.startup.start import start_runner
from moray_worker.startup.warm_up import padding_plan

STEPS = 48  # Whole write cycles of the deferred state update.


class CountingGroup(Group):
    """Rank 0 of `size`, with no others. `sent_bytes` is what it would send in a ring."""

    def __init__(self, size: int) -> None:
        super().__init__(0, size)
        self.calls, self.sent_bytes = 0, 0.0

    def all_reduce(self, tensor: Tensor, op: str = "sum") -> Tensor:
        self._count(2 * (self.size - 1) / self.size * tensor.nbytes)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        self._count((self.size - 1) * tensor.nbytes)
        return tensor.expand(self.size, *tensor.shape)

    def broadcast(self, tensor: Tensor) -> Tensor:
        self._count(tensor.nbytes)
        return tensor

    def _count(self, sent_bytes: float) -> None:
        if self.size > 1:
            self.calls += 1
            self.sent_bytes += sent_bytes


def estimate(arguments: argparse.Namespace) -> None:
    most = max(arguments.rows)
    # With no prompt to read, small limits make the start short.
    settings = settings_from(arguments, {"max_num_seqs": most, "max_num_batched_tokens": most}).for_engine()
    group = CountingGroup(settings.tensor_parallel_size)
    engine = Engine(start_runner(settings, group=group))
    for rows in arguments.rows:
        group.calls, group.sent_bytes = 0, 0
        with patch.dict(engine.runner.model_pass.graphs, clear=True):  # A replay would count nothing.
            engine.runner.run_alone(padding_plan(rows))
        calls, sent_bytes = group.calls, group.sent_bytes
        collectives = calls * arguments.latency_us / 1e6 + sent_bytes / (arguments.bandwidth_gb_s * 1e9)
        for context in arguments.at_context:
            step = time_decode(engine, rows, context, STEPS) / STEPS
            report(
                ranks=group.size,
                rows=rows,
                context=context,
                measured_step_ms=round(1000 * step, 3),
                collectives=calls,
                sent_bytes=round(sent_bytes),
                assumed_latency_us=arguments.latency_us,
                assumed_bandwidth_gb_s=arguments.bandwidth_gb_s,
                estimated_step_ms=round(1000 * (step + collectives), 3),
                estimated_tok_s=round(rows / (step + collectives), 1),
            )


def _counts(text: str) -> list[int]:
    if not all(part.isdecimal() and int(part) for part in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of positive whole numbers")
    return [int(part) for part in text.split(",")]


def _positive(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"{text} is not above 0")
    return float(text)


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=_counts, default=[1, 32], metavar="N[,N]", help="Default: 1,32.")
    parser.add_argument(
        "--at-context", type=_counts, default=[1536], metavar="N[,N]", help="Tokens a row. Default: 1536."
    )
    parser.add_argument("--latency-us", type=_positive, default=10, help="Of one collective. Default: 10.")
    parser.add_argument("--bandwidth-gb-s", type=_positive, default=200, help="Each way. Default: 200.")
    add_server_flags(parser, positional_model=True)
    try:
        estimate(parser.parse_args(words))
    except (StartupError, TimingError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
