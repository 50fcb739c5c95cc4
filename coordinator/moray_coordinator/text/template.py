"""Chat templates. They come with a checkpoint, so they run in an immutable sandbox."""

import json
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from moray_coordinator.errors import InvalidRequest
from moray_coordinator.text.markup import Markup, mark_all, special_tokens, unmarked, unmarked_tokens
from moray_coordinator.text.tokenizer import Tokenizer
from moray_worker.contract.errors import as_startup_error
from moray_worker.describe.config import read_json

MAX_PROMPT_CHARACTERS = 2**24
MAX_RENDER_SECONDS = 1.5  # Of CPU. The longest conversation allowed takes a fraction of it.

# Training code marks the assistant's text with this tag. It renders as its body.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
# Not those of tools, which Moray writes for a template that does not.
_CLOSING_TAG = re.compile(r"</((?!tool)\w{2,})>", re.IGNORECASE)

_LONGEST_HEADER_TOKENS = 16
_QUESTION, _ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer, variables: Mapping[str, str]) -> None:
        """`variables` are the named special tokens, such as `bos_token`."""
        self.source = source = _GENERATION_TAG.sub(r"\1\2with\3", source)
        self.named_tokens = variables
        self._tokenizer = tokenizer
        special = special_tokens(tokenizer)
        self._template = _sandbox().from_string(
            mark_all(source, special),
            globals={name: mark_all(token, special) for name, token in variables.items()},
        )
        self.markup = Markup(tokenizer)
        assembled = unmarked_tokens(self._every_role(), special)
        self.markup = Markup(tokenizer, self._free_tags(special) - assembled, assembled)
        self._header_start = self._find_header_start()

    def mentions(self, text: str) -> bool:
        return text in self.source

    def render(self, messages: Sequence[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        """Text for `markup` to encode."""
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        inputs = self.markup.shield({**defaults, **variables, "messages": list(messages)})
        try:
            return join_prompt(self._template.generate(inputs))
        except InvalidRequest:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = unmarked(str(error))
            raise InvalidRequest("messages", f"were refused by the chat template: {reason:.500}") from None

    def try_out(self, messages: Sequence[dict[str, Any]], **variables: Any) -> str:
        """For learning what the template does. It is empty if the template refuses."""
        try:
            return self.render(messages, variables)
        except InvalidRequest:
            return ""

    def end_of_turn(self) -> int | None:
        """The special token that closes the assistant's last message, if one alone does."""
        text = self.try_out([_QUESTION, _ANSWER], add_generation_prompt=False)
        ids = self.markup.encode(text.rpartition(_ANSWER["content"])[2].strip()) if text else []
        return ids[0] if len(ids) == 1 and not self._tokenizer.token_bytes[ids[0]] else None

    def snapshot_positions(self, prompt: Sequence[int]) -> tuple[int, ...]:
        """Where the closing assistant header starts. The next turn's prompt may differ from there on."""
        start = self._header_start
        for position in range(len(prompt) - 1, max(0, len(prompt) - _LONGEST_HEADER_TOKENS), -1):
            if start and list(prompt[position : position + len(start)]) == start:
                return (position,)
        return ()

    def _find_header_start(self) -> list[int]:
        """The assistant header's first tokens, such as `<|im_start|>assistant`. The rest can vary."""
        history, prompt = (
            unmarked(self.try_out([_QUESTION], add_generation_prompt=add)) for add in (False, True)
        )
        parted = (index for index, character in enumerate(history) if prompt[index : index + 1] != character)
        header = prompt[next(parted, len(history)) :]
        return self._tokenizer.encode(header, add_special_tokens=False)[:2]

    def _every_role(self) -> str:
        system, result = {"role": "system", "content": "Hm"}, {"role": "tool", "content": "Hm"}
        turns = [_QUESTION, _ANSWER]
        return "".join(map(self.try_out, ([*turns, _QUESTION], [system, _QUESTION], [*turns, result])))

    def _free_tags(self, special: set[str]) -> set[str]:
        """Pairs such as Granite's <schema> and </schema>. The template makes no turn of them, so none can."""
        pairs = [{f"<{match[1]}>", match[0]} for match in map(_CLOSING_TAG.fullmatch, special) if match]
        taken = " ".join([self.source, *self.named_tokens.values()])
        free = [pair for pair in pairs if pair <= special and not any(tag in taken for tag in pair)]
        return set().union(*free)


def join_prompt(pieces: Iterable[str]) -> str:
    """Stops as soon as the text is too long or too slow. Indenting can swell a deep schema a hundredfold."""
    kept, length, deadline = [], 0, 0.0
    for piece in pieces:
        kept.append(piece)
        if (length := length + len(piece)) > MAX_PROMPT_CHARACTERS:
            raise InvalidRequest("messages", f"make a prompt of over {MAX_PROMPT_CHARACTERS} characters")
        if len(kept) % 16 == 0:
            now = time.thread_time()
            if now > (deadline := deadline or now + MAX_RENDER_SECONDS):
                raise InvalidRequest("messages", f"take over {MAX_RENDER_SECONDS} s to make into a prompt")
    return "".join(kept)


def read_named_tokens(folder: Path) -> dict[str, str]:
    """Such as `eos_token`."""
    given = read_json(folder / "special_tokens_map.json", required=False)
    given |= read_json(folder / "tokenizer_config.json", required=False)
    return {
        name: value.get("content", "") if isinstance(value, dict) else value
        for name, value in given.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }


def load_chat_template(folder: Path, tokenizer: Tokenizer, source: str | None = None) -> ChatTemplate | None:
    """`source` takes the place of the checkpoint's own template."""
    config, variables = read_json(folder / "tokenizer_config.json", required=False), read_named_tokens(folder)
    saying = f"cannot read the chat template in {folder}"
    with as_startup_error(OSError, ValueError, TypeError, KeyError, jinja2.TemplateError, saying=saying):
        source = source or _template_source(folder, config)
        return ChatTemplate(source, tokenizer, variables) if source else None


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
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    sandbox.globals["raise_exception"] = _refuse
    return sandbox


def _to_json(value: Any, ensure_ascii: bool = False, **style: Any) -> str:
    """Jinja's own escapes HTML and sorts keys, which no model was trained on."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, **style)
    return encoder.encode(value) if encoder.indent is None else join_prompt(encoder.iterencode(value))


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
