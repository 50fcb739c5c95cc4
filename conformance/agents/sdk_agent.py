"""An agent on Anthropic's SDK. It works in the current folder, and keeps its conversation in its home."""

import json
import sys
from pathlib import Path

import anthropic

HISTORY = Path.home() / "history.json"


@anthropic.beta_tool
def read_file(path: str) -> str:
    """Returns a file's text."""
    return Path(path).read_text()


@anthropic.beta_tool
def edit_file(path: str, old: str, new: str) -> str:
    """Replaces `old` with `new` in a file."""
    Path(path).write_text(Path(path).read_text().replace(old, new))
    return "Done."


def main(model: str, task: str) -> None:
    messages = json.loads(HISTORY.read_text()) if HISTORY.exists() else []
    messages.append({"role": "user", "content": task})
    runner = anthropic.Anthropic(_strict_response_validation=True).beta.messages.tool_runner(
        model=model,
        max_tokens=4096,
        system=f"You edit files in this project.\n\n{Path('AGENTS.md').read_text()}",
        thinking={"type": "enabled", "budget_tokens": 1024},
        tools=[read_file, edit_file],
        messages=messages,
        stream=True,
    )
    for stream in runner:
        reply = stream.get_final_message()
        messages = [*messages, {"role": "assistant", "content": [block.to_dict() for block in reply.content]}]
        messages += filter(None, [runner.generate_tool_call_response()])
    print(*(block.text for block in reply.content if block.type == "text"))
    HISTORY.write_text(json.dumps(messages))


if __name__ == "__main__":
    main(*sys.argv[1:])
