"""The workloads. Each sends all its requests at once: random prompts, greedy, end tokens ignored."""

from dataclasses import dataclass

STANDARD_LENGTH = 1024

_LARGEST_STANDARD_ROW = {"gpt_oss": "256", "nemotron_h": "512", "falcon_h1": "128"}


@dataclass(frozen=True)
class Row:
    name: str
    concurrency: int
    input_len: int
    output_len: int

    @property
    def counted_tokens(self) -> int:
        return self.concurrency * (self.input_len if self.name == "prefill" else self.output_len)


NAMED_ROWS = {"prefill": Row("prefill", 16, 4096, 1), "headline": Row("headline", 512, 1024, 8192)}


def standard_row_names(model_type: str) -> list[str]:
    largest = [_LARGEST_STANDARD_ROW[model_type]] if model_type in _LARGEST_STANDARD_ROW else []
    return ["1", "32", *largest, "prefill"]


def make_rows(names: list[str], input_len: int, output_len: int) -> list[Row]:
    """The lengths apply to numbered rows. A named row means one workload only."""
    return [NAMED_ROWS.get(name) or Row(name, int(name), input_len, output_len) for name in names]
