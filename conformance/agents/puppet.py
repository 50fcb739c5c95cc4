"""A tiny model in a real family's layout and chat format, which can be made to say anything.

Its output head is zero, so biases alone order the tokens, and a presence penalty lets each come once.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from tests.chat.models import MODELS, published_template
from tests.support.checkpoints import write_checkpoint

CONTEXT = 65536
FORMATS = {"nemotron-h": "nemotron_3_nano", "gpt-oss": "gptoss"}  # By the checkpoint's variant.

_PIECE_CHARACTERS = 6
_PENALTY = 2
_BYTE_LEVEL = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


Line = Call | str  # One reply.


class Puppet:
    def __init__(self, folder: Path, variant: str, base_tokenizer: Path, lines: Iterable[Line]) -> None:
        """`lines` are all that it will be asked to say."""
        self.folder, self._variant = folder, variant
        family = MODELS[FORMATS[variant]]
        self._markers = {*family.special, *family.ordinary, family.end_of_turn}
        definition = json.loads(base_tokenizer.read_text())
        vocabulary = definition["model"]["vocab"]
        # No merge leads to these tokens, so prompts never hold them.
        for piece in (piece for line in lines for piece in self._pieces(line) if piece not in self._markers):
            vocabulary.setdefault(piece, len(vocabulary))
        self._tokenizer = Tokenizer.from_str(json.dumps(definition))
        self._tokenizer.add_special_tokens(list(family.special))
        self._tokenizer.add_tokens([AddedToken(each, normalized=False) for each in family.ordinary])

        size = self._tokenizer.get_vocab_size()
        write_checkpoint(folder, variant, vocab_size=size, max_position_embeddings=CONTEXT)
        self._tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text("{}")
        (folder / "chat_template.jinja").write_text(published_template(FORMATS[variant]))
        tensors = load_file(folder / "model.safetensors")
        tensors["lm_head.weight"].zero_()
        save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")

    def sampling_for(self, line: Line) -> dict[str, Any]:
        """The sampling fields that make it say this."""
        tokens = list(map(self._tokenizer.token_to_id, self._pieces(line)))
        biases = {token: 100 - _PENALTY * place / len(tokens) for place, token in enumerate(tokens)}
        return {"temperature": 0, "presence_penalty": _PENALTY, "logit_bias": biases}

    def _pieces(self, line: Line) -> list[str]:
        """Tokens as the vocabulary spells them, with none twice."""
        pieces: list[str] = []
        for part in re.split(f"({'|'.join(map(re.escape, self._markers))})", self._written(line)):
            if part in self._markers:
                pieces.append(part)
            elif part:
                _add_distinct(pieces, _BYTE_LEVEL.pre_tokenize_str(part)[0][0])
        assert len(set(pieces)) == len(pieces), pieces
        return pieces

    def _written(self, line: Line) -> str:
        if self._variant == "gpt-oss":  # Reasoning would need its markers twice.
            if isinstance(line, str):
                return f"<|channel|>final<|message|>{line}<|return|>"
            header = f"<|channel|>commentary to=functions.{line.name} <|constrain|>json"
            return f"{header}<|message|>{json.dumps(line.arguments)}<|call|>"
        if isinstance(line, str):
            return f"That is all.\n</think>\n{line}<|im_end|>"
        values = "".join(
            f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in line.arguments.items()
        )
        call = f"<tool_call>\n<function={line.name}>\n{values}</function>\n</tool_call>"
        return f"A tool will do it.\n</think>{call}<|im_end|>"


def _add_distinct(pieces: list[str], text: str) -> None:
    piece = ""
    for character in text:
        piece += character
        if len(piece) >= _PIECE_CHARACTERS and piece not in pieces:
            pieces.append(piece)
            piece = ""
    if piece and pieces and len(text) > len(piece):
        pieces[-1] += piece
    elif piece:
        pieces.append(piece)
