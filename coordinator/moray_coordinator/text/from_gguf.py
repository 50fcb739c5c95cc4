"""The tokenizer and chat template that a GGUF file carries."""

import jinja2

from moray_coordinator.text.template import ChatTemplate
from moray_coordinator.text.tokenizer import Tokenizer
from moray_worker.contract.errors import as_startup_error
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
    # The library raises nothing narrower.
    with as_startup_error(Exception, saying=f"cannot read the tokenizer in {fields.origin}"):
        tokenizer = Tokenizer(definition, vocab_size)
    saying = f"cannot read the chat template in {fields.origin}"
    with as_startup_error(TypeError, jinja2.TemplateError, saying=saying):
        return tokenizer, ChatTemplate(source, tokenizer, named_tokens(fields)) if source else None
