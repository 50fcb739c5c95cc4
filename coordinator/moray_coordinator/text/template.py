"""Chat templates. They come with a checkpoint, so they run in an immutable sandbox."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from moray_coordinator.errors import InvalidRequest
from moray_coordinator.text.tokenizer import Tokenizer
from moray_worker.contract.errors import StartupError
from moray_worker.describe.config import read_json

# While the template runs, a special token spelled in a message is hidden as hex between two of these.
# No client can guess it, and it passes unchanged through filters such as tojson and trim.
_FENCE = secrets.token_hex(16)
_CUT = secrets.token_hex(16)  # Marks where a message that is to be continued ends.

# Training code marks the assistant's text with this tag. It renders as its body.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")

_LONGEST_HEADER_TOKENS = 16


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer, variables: Mapping[str, str]) -> None:
        """`variables` are the named special tokens, such as `bos_token`."""
        source = _GENERATION_TAG.sub(r"\1\2with\3", source)
        self._template = _sandbox().from_string(source, globals=dict(variables))
        self._tokenizer = tokenizer
        self.source = source
        self.named_tokens = variables
        self._header_start = self._find_header_start()

    def mentions(self, text: str) -> bool:
        return text in self.source

    def encode(
        self,
        messages: Sequence[dict[str, Any]],
        variables: Mapping[str, Any] | None = None,
        continues: bool = False,
    ) -> list[int]:
        """The prompt for the assistant's next turn, or with `continues` for the rest of the last message.

        Only the template itself can write special tokens.
        """
        inputs = self._hide_special_tokens({**(variables or {}), "messages": list(messages)})
        if continues:
            inputs["messages"][-1]["content"] += _CUT
        text, cut, _ = self._render(inputs).partition(_CUT)
        if continues and not cut:
            raise InvalidRequest("continue_final_message", "cannot be used: the template drops that message")
        if _FENCE not in text:
            return self._tokenizer.encode(text, add_special_tokens=False)
        ids = []
        for piece, special in self._tokenizer.split_at_special_tokens(text):
            if special:
                ids += self._tokenizer.encode(piece, add_special_tokens=False)
            else:
                ids += self._tokenizer.encode_literally(_reveal(piece))
        return ids

    def snapshot_positions(self, prompt: Sequence[int]) -> tuple[int, ...]:
        """Where the closing assistant header starts. The next turn's prompt may differ from there on."""
        start = self._header_start
        for position in range(len(prompt) - 1, max(0, len(prompt) - _LONGEST_HEADER_TOKENS), -1):
            if start and list(prompt[position : position + len(start)]) == start:
                return (position,)
        return ()

    def _find_header_start(self) -> list[int]:
        """The assistant header's first tokens, such as `<|im_start|>assistant`. The rest can vary."""
        messages = [{"role": "user", "content": "Hi"}]
        try:
            history, prompt = (
                self._template.render(messages=messages, add_generation_prompt=add, tools=None)
                for add in (False, True)
            )
        except Exception:  # The requests that it fails on will say why.
            return []
        parted = (index for index, character in enumerate(history) if prompt[index : index + 1] != character)
        header = prompt[next(parted, len(history)) :]
        return self._tokenizer.encode(header, add_special_tokens=False)[:2]

    def _render(self, inputs: dict[str, Any]) -> str:
        try:
            return self._template.render(
                {"add_generation_prompt": True, "tools": None, "documents": None} | inputs
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InvalidRequest("messages", f"were refused by the chat template: {error!s:.500}") from None

    def _hide_special_tokens(self, value: Any) -> Any:
        if isinstance(value, str):
            pieces = self._tokenizer.split_at_special_tokens(value)
            return "".join(_hide(piece) if special else piece for piece, special in pieces)
        if isinstance(value, list):
            return [self._hide_special_tokens(item) for item in value]
        if isinstance(value, dict):
            return {self._hide_special_tokens(key): self._hide_special_tokens(value[key]) for key in value}
        return value


def _hide(text: str) -> str:
    return f"{_FENCE}:{text.encode().hex()}:"


def _reveal(text: str) -> str:
    return re.sub(f"{_FENCE}:([0-9a-f]+):", lambda match: bytes.fromhex(match[1]).decode(), text)


def load_chat_template(folder: Path, tokenizer: Tokenizer, source: str | None = None) -> ChatTemplate | None:
    """`source` takes the place of the checkpoint's own template."""
    config = read_json(folder / "tokenizer_config.json", required=False)
    named_tokens = read_json(folder / "special_tokens_map.json", required=False) | config
    variables = {
        name: value.get("content", "") if isinstance(value, dict) else value
        for name, value in named_tokens.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }
    try:
        source = source or _template_source(folder, config)
        return ChatTemplate(source, tokenizer, variables) if source else None
    except (OSError, ValueError, TypeError, KeyError, jinja2.TemplateError) as error:
        raise StartupError(f"cannot read the chat template in {folder}: {error}") from None


def _template_source(folder: Path, config: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text(encoding="utf-8-sig")
    source = (config | read_json(folder / "chat_template.json", required=False)).get("chat_template")
    if isinstance(source, list):
        return {entry["name"]: entry["template"] for entry in source}.get("default")
    return source


def _sandbox() -> ImmutableSandboxedEnvironment:
    """The dialect that published templates are written in."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # Jinja's own tojson escapes HTML and sorts keys, which no model was trained on.
    sandbox.filters["tojson"] = lambda value, **style: json.dumps(value, **{"ensure_ascii": False, **style})
    sandbox.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    sandbox.globals["raise_exception"] = _refuse
    return sandbox


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
