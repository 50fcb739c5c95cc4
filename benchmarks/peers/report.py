"""Adds to the kernels' table why a peer has no time, and whether each target is met."""

from collections import defaultdict

from benchmarks.peers.targets import Summary, summarize
from moray.bench.kernels.report import Report, figure

_TARGET = "{:<44}{:>9}{:>6}{:>7}  {:<23}{}"


def print_verdicts(report: Report) -> None:
    reasons: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for cell in report.cells:
        for name, result in cell.peers.items():
            if isinstance(result, str) and ":" in result:
                reasons[name, result].append(cell.model)
    if reasons:
        report.say("")
    for (name, reason), models in reasons.items():
        report.say(f"{name} on {', '.join(dict.fromkeys(models))} {reason}")
    if summaries := summarize(report.cells):
        report.say("\n" + _TARGET.format("target", "cells", "mean", "least", "wanted", "").rstrip())
    for summary in summaries:
        report.say(_target_line(summary))


def _target_line(summary: Summary) -> str:
    target, ratios = summary.target, summary.ratios
    mean, least = (figure(summary.mean, 2), figure(min(ratios), 2)) if ratios else ("-", "-")
    bounds = (("mean", target.mean), ("least", target.least))
    wanted = ", ".join(f"{name} {bound:.2f}" for name, bound in bounds if bound)
    return _TARGET.format(
        target.name, f"{len(ratios)} of {target.cells}", mean, least, wanted, summary.verdict
    )
