"""The program that finishes and compiles a draft of a grammar. A client's can crash llguidance."""

import json
from typing import Any

from moray_worker.contract.confinement import Frame, Job, serve_forks

GRAMMAR, PROBLEM = range(2)
SECONDS = 0.7  # A replica has twice this, as it must also build the first mask.
MEMORY_BYTES = 128 * 2**20


def finish(draft: str) -> str:
    """The grammar for llguidance. Raises ValueError if it cannot be used."""
    from llguidance import LLMatcher

    parts = list(map(_in_lark, json.loads(draft)["grammars"]))
    grammar = json.dumps({"grammars": parts}, ensure_ascii=False)
    if problem := LLMatcher.validate_grammar(grammar):
        raise ValueError(problem)
    return grammar


def _in_lark(part: dict[str, Any]) -> dict[str, Any]:
    from llguidance import LLMatcher
    from llguidance.gbnf_to_lark import any_to_lark

    if "regex" in part:
        [converted] = json.loads(LLMatcher.grammar_from_regex(part.pop("regex")))["grammars"]
        part["lark_grammar"] = converted["lark_grammar"]
    elif "lark_or_gbnf" in part:
        try:
            part["lark_grammar"] = any_to_lark(part.pop("lark_or_gbnf"))
        except Exception as error:  # The converter raises nothing narrower.
            raise ValueError(str(error) or type(error).__name__) from None
    return part


def _check(job: Job) -> None:
    job.limit_memory(MEMORY_BYTES)
    job.limit_seconds(SECONDS)
    try:
        job.send(Frame(GRAMMAR, 0, finish(next(job.frames()).payload.decode()).encode()))
    except ValueError as error:
        job.send(Frame(PROBLEM, 0, " ".join(str(error)[:300].split()).encode(errors="replace")))


if __name__ == "__main__":
    import llguidance.gbnf_to_lark  # noqa: F401  Once, and not in each job.

    serve_forks(_check)
