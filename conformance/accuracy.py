"""`make accuracy`: runs a model's published check through Moray, and prints both scores.

Flags that it does not know go to `moray serve`.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from conformance import gsm8k
from conformance.serving import NAME, log_of, moray, run_client
from moray_worker.describe.metadata import Checkpoint, open_checkpoint

# All were measured with vLLM. GSM8K is 5-shot and strict, for Nemotron-3-Nano NVFP4 on two GPUs.
PUBLISHED_GSM8K = {"auto": 0.842, "horizontal": 0.844}
# By the number of layers: gpt-oss-20b and gpt-oss-120b.
PUBLISHED_GPQA = {24: {"low": 0.567, "medium": 0.684}, 36: {"low": 0.641, "medium": 0.710}}
GPQA_FROM_FILE = Path(__file__).with_name("gpqa_from_file.py")

Result = tuple[str, float, float | None]


def run_gsm8k(checkpoint: Checkpoint, arguments: argparse.Namespace, flags: list[str]) -> Iterator[Result]:
    limit = ("--limit", arguments.limit) if arguments.limit else ()
    is_nano = (checkpoint.model_type, checkpoint.config.get("hidden_size")) == ("nemotron_h", 2688)
    for algorithm in PUBLISHED_GSM8K if is_nano else ["auto"]:
        with moray("moray-gsm8k", arguments.model, "--mamba-ssu-algorithm", algorithm, *flags) as server:
            options = ("--num_fewshot", 5, *limit, *gsm8k.through(server.url))
            folder = gsm8k.evaluate(f"gsm8k-{algorithm}", arguments.gsm8k, [gsm8k.GENERATE], *options)
        check = "GSM8K 5-shot strict" + (f", SSU {algorithm}" if is_nano else "")
        yield check, gsm8k.strict_score(folder), PUBLISHED_GSM8K[algorithm] if is_nano else None


def run_gpqa(checkpoint: Checkpoint, arguments: argparse.Namespace, flags: list[str]) -> Iterator[Result]:
    if arguments.limit:
        sys.exit("--limit is for GSM8K: gpt_oss.evals runs all of GPQA or none")
    published = PUBLISHED_GPQA.get(checkpoint.config.get("num_hidden_layers"), {})
    program = (GPQA_FROM_FILE, arguments.gpqa) if arguments.gpqa else ("-m", "gpt_oss.evals")
    with moray("moray-gpqa", arguments.model, *flags) as server:
        for effort in ("low", "medium"):
            name = f"gpqa-{effort}"
            output = run_client(
                "gpt_oss",
                name,
                *(*program, "--base-url", f"{server.url}/v1", "--model", NAME),
                *("--eval", "gpqa", "--reasoning-effort", effort, "--n-threads", 128),
            )
            if refused := output.count("Bad Request Error"):  # It would score them as wrong answers.
                sys.exit(f"Moray refused {refused} requests, so there is no score; see {log_of(name)}")
            score = float(re.findall(r"'metric': ([0-9.]+)", output)[-1])
            yield f"GPQA, {effort} effort", score, published.get(effort)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument(
        "--gsm8k", type=Path, help="A folder with train.jsonl and test.jsonl. Default: the Hub."
    )
    parser.add_argument("--gpqa", type=Path, help="A copy of gpqa_diamond.csv. Default: it is downloaded.")
    parser.add_argument("--limit", type=int, help="Run only this many GSM8K items, as a trial.")
    arguments, flags = parser.parse_known_args()
    if arguments.gpqa and not arguments.gpqa.is_file():
        parser.error(f"there is no file {arguments.gpqa}")
    checkpoint = open_checkpoint(arguments.model, weights=False)
    run = run_gpqa if checkpoint.model_type == "gpt_oss" else run_gsm8k
    for check, score, published in run(checkpoint, arguments, flags):
        trial = f" on {arguments.limit} items only" if arguments.limit else ""
        beside = "none" if published is None else f"{published:.3f}"
        print(f"{check}: Moray {score:.3f}{trial}; published: {beside}", flush=True)


if __name__ == "__main__":
    main()
