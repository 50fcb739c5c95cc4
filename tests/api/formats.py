"""Tiny checkpoints whose tokenizers and templates have the markup of gpt-oss and of Nemotron."""

import json

from tokenizers import AddedToken, Tokenizer

from tests.support.checkpoints import write_checkpoint
from tests.support.tokenizer import write_tokenizer

HARMONY_TOKENS = [
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
]
TAG_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

# Moray writes Harmony itself. The template only shows that the model speaks it.
HARMONY_TEMPLATE = """\
{%- for message in messages %}<|start|>{{ message.role }}
{%- if message.role == 'assistant' %}<|channel|>final{% endif %}<|message|>{{ message.content }}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""

THINK_TEMPLATE = """\
{%- for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}
{%- for message in messages %}<|im_start|>{{ message.role + '\\n' + message.content }}
{%- for call in message.tool_calls | default([]) %}<tool_call>{{ call.function.name }}
{%- for key, value in call.function.arguments | items %} {{ key }}={{ value }}{% endfor %}</tool_call>
{%- endfor %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{{ '<think>\\n' if enable_thinking | default(true) else '<think></think>' }}{% endif %}"""

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 6}, "days": {"enum": [1, 2, 3]}},
            "required": ["city", "days"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}


def write_harmony(folder):
    return _write(folder, HARMONY_TOKENS, True, HARMONY_TEMPLATE, ["<|return|>", "<|call|>"])


def write_thinker(folder):
    return _write(folder, TAG_TOKENS, False, THINK_TEMPLATE, ["<|im_end|>"])


def _write(folder, tokens, special, template, stops):
    folder = write_checkpoint(folder, "llama")
    write_tokenizer(folder, 310)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(token, special=special, normalized=False) for token in tokens])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": list(map(tokenizer.token_to_id, stops))})
    )
    return folder
