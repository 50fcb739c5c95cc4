"""The workloads: random prompts, greedy by default, end tokens ignored."""

from dataclasses import dataclass

STANDARD_LENGTH = 1024

CHAT_TURNS = 8
FEW_SHOT_HEADER_TOKENS = 900
LONG_HISTORY_TOKENS = 16_000
MESSAGE_TOKENS = 200
SYSTEM_PROMPT_TOKENS = 1000

_LARGEST_STANDARD_ROW = {"gpt_oss": "256", "nemotron_h": "512", "falcon_h1": "128"}


@dataclass(frozen=True)
class Row:
    name: str
    concurrency: int
    input_len: int  # Of its longest prompt.
    output_len: int
    temperature: float = 0
    top_p: float = 1
    repeats: int = 1
    """With several, the figures are their means, after one more run that is not timed."""

    @property
    def counted_tokens(self) -> int:
        return self.concurrency * (self.input_len if self.name in PROMPT_ROWS else self.output_len)


NAMED_ROWS = {
    "prefill": Row("prefill", 16, 4096, 1),
    "headline": Row("headline", 512, 1024, 8192),
    "long-prompt": Row("long-prompt", 1, 128_000, 1),
    "stall": Row("stall", 33, 32_000, 1),  # 32 streams and the prompt that holds them up; see stall.py.
    # llama-bench's two tests.
    "pp512": Row("pp512", 1, 512, 1, repeats=5),
    "tg128": Row("tg128", 1, 1, 128, repeats=5),
    # The prefix cache's rows, which reuse.py runs.
    "chat": Row("chat", 32, SYSTEM_PROMPT_TOKENS + (2 * CHAT_TURNS - 1) * MESSAGE_TOKENS, MESSAGE_TOKENS),
    "few-shot": Row("few-shot", 256, FEW_SHOT_HEADER_TOKENS + 64, 64),
    "next-turn": Row("next-turn", 1, LONG_HISTORY_TOKENS + MESSAGE_TOKENS, 8),
    "no-reuse": Row("no-reuse", 32, 1024, 128),
}
PROMPT_ROWS = ("prefill", "long-prompt", "pp512")


def standard_row_names(model_type: str) -> list[str]:
    largest = [_LARGEST_STANDARD_ROW[model_type]] if model_type in _LARGEST_STANDARD_ROW else []
    return ["1", "32", *largest, "prefill"]


def make_rows(names: list[str], input_len: int, output_len: int) -> list[Row]:
    """The lengths apply to numbered rows. A named row means one workload only."""
    return [NAMED_ROWS.get(name) or Row(name, int(name), input_len, output_len) for name in names]
