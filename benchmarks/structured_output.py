"""How much a request with a JSON schema slows the plain requests beside it, in an engine in this process.

python -m benchmarks.structured_output MODEL [--tokenizer FOLDER] [--load-format dummy] [--rows 1,31]

Steps with and without the grammar alternate in short runs of the same size, and their medians are compared.
"""

import argparse
import json
import statistics
import time
from itertools import pairwise
from pathlib import Path

from moray_coordinator.grammar import GrammarBuilder
from moray_coordinator.requests import Constraint
from moray_worker.checkpoint.metadata import open_checkpoint
from moray_worker.execution.engine import Engine
from moray_worker.execution.grammars import Grammars
from moray_worker.logs import configure_logging
from moray_worker.scheduling.request import Adjustments, Request, Sampling
from moray_worker.settings import EngineSettings

RECORD = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer"},
    "notes": {"type": "string"},
}
SCHEMA = {
    "type": "array",
    "minItems": 99,
    "items": {"type": "object", "properties": RECORD, "required": [*RECORD]},
}


def step_seconds(engine: Engine, plain_rows: int, steps: int, adjustments: Adjustments | None) -> list[float]:
    for row in range(plain_rows + 1):
        sampling, own = Sampling(temperature=1, seed=row), adjustments if row == 0 else None
        engine.scheduler.submit(
            Request(row, [row + 100], steps + 4, sampling, adjustments=own, skip_prefix_cache=True)
        )
    # On CPU, other programs on the machine would swamp the difference in wall-clock time.
    times, clock = (
        [],
        time.process_time if engine.runner.operations.device.type == "cpu" else time.perf_counter,
    )
    while engine.busy:
        endings = engine.step().endings
        assert not any(ending.message for ending in endings), endings
        times.append(clock())
    return [later - earlier for earlier, later in pairwise(times[2:-2])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokenizer", type=Path, help="Default: the model's.")
    parser.add_argument("--load-format", default="auto")
    parser.add_argument("--rows", default="1,31", help="Plain requests beside the one with a schema.")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    configure_logging("warning")
    counts = [int(each) for each in arguments.rows.split(",")]
    checkpoint = open_checkpoint(arguments.model, weights=False)
    limits = {"max_num_seqs": max(counts) + 1, "max_model_len": 1024}
    engine = Engine.start(EngineSettings(model=arguments.model, load_format=arguments.load_format, **limits))
    grammars, builder = Grammars(checkpoint.vocab_size), GrammarBuilder()
    definition = ((arguments.tokenizer or checkpoint.folder) / "tokenizer.json").read_text()
    grammars.load_tokenizer(definition, checkpoint.stop_token_ids)
    grammar = builder.finish("schema", builder.constraint(Constraint("json_schema", SCHEMA, "schema")))
    for count in counts:
        without, with_schema = [], []
        for _ in range(3):
            without += step_seconds(engine, count, arguments.steps, None)
            with_schema += step_seconds(
                engine, count, arguments.steps, Adjustments(matcher=grammars.compile(grammar))
            )
        plain, slowed = (1000 * statistics.median(each) for each in (without, with_schema))
        figures = {"step_ms": round(plain, 3), "with_schema_ms": round(slowed, 3)}
        print(
            json.dumps(
                {"plain_rows": count, **figures, "slower_percent": round(100 * (slowed / plain - 1), 1)}
            )
        )


if __name__ == "__main__":
    main()
