"""GSM8K through lm_eval. The data comes from the Hub, or from a folder with train.jsonl and test.jsonl."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

from conformance.serving import NAME, RESULTS, client_python, run_client

GENERATE, SCORE = "gsm8k_generate", "gsm8k_score"


def through(url: str, tokenizer: Path | None = None, concurrency: int = 512) -> list[str]:
    """lm_eval's arguments for a server. Scoring needs the tokenizer."""
    tokens = f"huggingface,tokenizer={tokenizer}" if tokenizer else "None,tokenized_requests=False"
    settings = f"base_url={url}/v1/completions,model={NAME},num_concurrent={concurrency},timeout=3600"
    return ["--model", "local-completions", "--model_args", f"{settings},tokenizer_backend={tokens}"]


def evaluate(name: str, data: Path | None, tasks: list[str], *arguments: object) -> Path:
    """Returns the folder of lm_eval's results."""
    folder = RESULTS / name
    shutil.rmtree(folder, ignore_errors=True)
    _write_tasks(folder / "tasks", data)
    run_client(
        "lm_eval",
        name,
        *("-m", "lm_eval", "--include_path", folder / "tasks", "--tasks", ",".join(tasks)),
        *("--output_path", folder, "--log_samples", *arguments),
        HF_DATASETS_OFFLINE="1" if data else "0",
    )
    return folder


def strict_score(folder: Path) -> float:
    [path] = folder.rglob("results_*.json")
    return json.loads(path.read_text())["results"][GENERATE]["exact_match,strict-match"]


def responses(folder: Path, task: str) -> dict[int, Any]:
    [path] = folder.rglob(f"samples_{task}_*.jsonl")
    with path.open() as lines:
        return {sample["doc_id"]: sample["resps"][0][0] for sample in map(json.loads, lines)}


def _write_tasks(folder: Path, data: Path | None) -> None:
    source: dict[str, Any] = {"dataset_path": "openai/gsm8k", "dataset_name": "main"}
    if data:
        files = {split: str(data.resolve() / f"{split}.jsonl") for split in ("train", "test")}
        source = {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": files}}
    find = "import importlib.util as u; print(u.find_spec('lm_eval').submodule_search_locations[0])"
    package = subprocess.check_output([client_python("lm_eval"), "-c", find], text=True).strip()
    tasks: dict[str, dict[str, Any]] = {
        GENERATE: {"include": f"{package}/tasks/gsm8k/gsm8k.yaml", "tag": []},
        SCORE: {
            "output_type": "loglikelihood",
            "test_split": "test",
            "num_fewshot": 0,
            "doc_to_text": "Question: {{question}}\nAnswer:",
            "doc_to_target": " {{answer}}",
            "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
        },
    }
    folder.mkdir(parents=True)
    for task, definition in tasks.items():
        (folder / f"{task}.yaml").write_text(json.dumps({"task": task, **definition, **source}))
