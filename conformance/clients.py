"""`make conformance`: real clients against a live Moray on loopback, serving SmolLM2 in float32 on CPU."""

import argparse
import json
import shutil
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import openai

from conformance import gsm8k
from conformance.serving import NAME, RESULTS, Server, background, client_python, log_of, moray, run_client
from moray_worker.describe.metadata import open_checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ITEMS = 20
TOLERANCE = 1e-3


def require(holds: object, otherwise: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {otherwise}")


def check_lm_eval(server: Server, model: Path, data: Path | None) -> str:
    tasks = [gsm8k.GENERATE, gsm8k.SCORE]
    common = ("--limit", ITEMS, "--num_fewshot", 2, "--gen_kwargs", "max_gen_toks=128")
    ours = gsm8k.evaluate("lm_eval-moray", data, tasks, *common, *gsm8k.through(server.url, model))
    own_backend = ("--model", "hf", "--model_args", f"pretrained={model},dtype=float32", "--device", "cpu")
    theirs = gsm8k.evaluate("lm_eval-hf", data, tasks, *common, *own_backend, "--batch_size", 10)

    texts, expected_texts = (gsm8k.responses(each, gsm8k.GENERATE) for each in (ours, theirs))
    scores, expected_scores = (gsm8k.responses(each, gsm8k.SCORE) for each in (ours, theirs))
    require(len(texts) == len(scores) == ITEMS, f"lm_eval did not run {ITEMS} items")
    different = [item for item in texts if texts[item] != expected_texts[item]]
    require(not different, f"generations differ from the hf backend's on items {different}")
    error = max(abs(float(scores[item][0]) - float(expected_scores[item][0])) for item in scores)
    require(error <= TOLERANCE, f"a loglikelihood differs from the hf backend's by {error}")
    require(all(scores[item][1] == expected_scores[item][1] for item in scores), "is_greedy differs")
    return f"{ITEMS} generations equal the hf backend's; loglikelihoods are within {error:.1e}"


def check_aiperf(server: Server, model: Path, data: Path | None) -> str:
    folder = RESULTS / "aiperf"
    shutil.rmtree(folder, ignore_errors=True)
    run_client(
        "aiperf",
        "aiperf",
        *("-m", "aiperf", "profile", "--model", NAME, "--tokenizer", model, "--url", server.url),
        *("--endpoint-type", "chat", "--streaming", "--concurrency", 4, "--request-count", 8),
        *("--isl", 32, "--osl", 16, "--use-server-token-count", "--extra-inputs", "ignore_eos:true"),
        *("--no-gpu-telemetry", "--ui-type", "None", "--artifact-dir", folder),
    )
    report = json.loads((folder / "profile_export_aiperf.json").read_text())
    lengths = report["output_sequence_length"]
    require(report["request_count"]["avg"] == 8 and not report.get("error_summary"), "aiperf had errors")
    require(lengths["min"] == lengths["max"] == 16, f"aiperf counted {lengths} tokens")
    require(report["inter_token_latency"]["avg"] > 0, "aiperf found no time between tokens")
    return "8 streams of 16 tokens each, with no errors"


def check_gpt_oss(server: Server, model: Path, data: Path | None) -> str:
    for sampler in ("responses", "chat_completions"):
        output = run_client(
            "gpt_oss",
            f"gpt_oss-{sampler}",
            *("-m", "gpt_oss.evals", "--base-url", f"{server.url}/v1", "--model", NAME),
            *("--eval", "basic", "--reasoning-effort", "low", "--sampler", sampler),
        )
        require(
            "Bad Request" not in output and "'metric': 1.0" in output, f"basic did not score 1 ({sampler})"
        )
    return "basic scores 1.0 through responses and through chat completions"


def check_smg(server: Server, model: Path, data: Path | None) -> str:
    port = _free_port()
    command = [
        *(client_python("smg"), "-m", "smg.launch_router", "--worker-urls", f"grpc://{server.grpc_address}"),
        *("--tokenizer-path", model, "--host", "127.0.0.1", "--port", port),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", _free_port()),
    ]
    messages = [{"role": "user", "content": "What is a moray eel?"}]
    request: dict[str, Any] = {"model": NAME, "messages": messages, "temperature": 0, "max_tokens": 12}
    direct = openai.OpenAI(base_url=f"{server.url}/v1", api_key="empty").chat.completions.create(**request)
    expected = direct.choices[0].message.content
    gateway = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="empty").chat.completions
    with background("smg", command) as process:
        deadline = time.monotonic() + 180
        while True:
            try:
                whole = gateway.create(**request)
                break
            except openai.APIError as error:
                require(
                    process.poll() is None and time.monotonic() < deadline, f"{error}; see {log_of('smg')}"
                )
                time.sleep(1)
        pieces = [each.choices[0].delta.content or "" for each in gateway.create(**request, stream=True)]
        schema = {"type": "object", "properties": {"is_fish": {"type": "boolean"}}, "required": ["is_fish"]}
        layout: Any = {"name": "fact", "schema": schema | {"additionalProperties": False}}
        shaped = gateway.create(**request, response_format={"type": "json_schema", "json_schema": layout})
    require(
        whole.choices[0].message.content == "".join(pieces) == expected, "SMG's text differs from Moray's"
    )
    require(whole.usage.total_tokens == direct.usage.total_tokens, "SMG's usage differs from Moray's")
    require(list(json.loads(shaped.choices[0].message.content)) == ["is_fish"], "the schema was not followed")
    return "its whole and streamed replies equal Moray's own, and a JSON schema is followed"


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


CHECKS: dict[str, Callable[[Server, Path, Path | None], str]] = {
    "smg": check_smg,
    "gpt_oss": check_gpt_oss,
    "aiperf": check_aiperf,
    "lm_eval": check_lm_eval,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--gsm8k", type=Path, help="A folder with train.jsonl and test.jsonl. Default: the Hub."
    )
    parser.add_argument("--only", choices=CHECKS, action="append", help="One client. Repeatable.")
    arguments = parser.parse_args()
    model = open_checkpoint(MODEL).folder
    chosen = arguments.only or CHECKS
    flags = ("--device", "cpu", "--dtype", "float32", "--max-model-len", 2048)
    with moray(f"moray-{'-'.join(chosen)}", model, *flags) as server:
        for client in chosen:
            print(f"{client}: {CHECKS[client](server, model, arguments.gsm8k)}", flush=True)


if __name__ == "__main__":
    main()
