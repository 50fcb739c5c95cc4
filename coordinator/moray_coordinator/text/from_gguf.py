"""The tokenizer and chat template that a GGUF file carries."""

import jinja2

from moray_coordinator.text.template import ChatTemplate
from moray_coordinator.text.tokenizer import Tokenizer
from moray_worker.contract.errors import StartupError
from moray_worker.describe.gguf.files import Gguf
from moray_worker.describe.gguf.tokenizer import named_tokens, tokenizer_definition


def load_gguf_text(
    gguf: Gguf, vocab_size: int, source: str | None = None
) -> tuple[Tokenizer | None, ChatTemplate | None]:
    """`source` takes the place of the file's own template."""
    fields = gguf.fields
    definition, source = tokenizer_definition(fields), source or fields.get("tokenizer.chat_template")
    if definition is None:
        return None, None
    try:
        tokenizer = Tokenizer(definition, vocab_size)
    except Exception as error:  # The library raises nothing narrower.
        raise StartupError(f"cannot read the tokenizer in {fields.origin}: {error}") from None
    try:
        return tokenizer, ChatTemplate(source, tokenizer, named_tokens(fields)) if source else None
    except (TypeError, jinja2.TemplateError) as error:
        raise StartupError(f"cannot read the chat template in {fields.origin}: {error}") from None
