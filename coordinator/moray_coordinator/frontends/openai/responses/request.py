"""The body of POST /v1/responses."""

from typing import Any, Literal

from pydantic import Field, SkipValidation

from moray_coordinator.chat.conversation import Message
from moray_coordinator.errors import InvalidRequest
from moray_coordinator.frontends.http.body import Frozen, Object
from moray_coordinator.frontends.openai.fields import ChatOptions, Constrained, JsonSchema, ResponseFormat
from moray_coordinator.text.json_values import checked_json

# A stream repeats these three times.
_MOST_BYTES = {"metadata": 2**16, "reasoning": 2**16, "tool_choice": 2**18, "text": 2**21, "tools": 2**21}

# No model here has a setting for it.
_VERBOSITIES = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}
_ASKS_FOR_NOTHING = {"top_logprobs": 0, "best_of": 1, "n": 1} | dict.fromkeys(
    ("logprobs", "prompt", "prompt_logprobs")
)
_REPEATED = {"instructions", "max_output_tokens", "metadata", "previous_response_id", "reasoning", "text"}
_REPEATED |= {"temperature", "top_p"}


class Reasoning(Frozen):
    effort: str | None = None


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class Text(Frozen):
    format: TextFormat = TextFormat()
    verbosity: Literal["low", "medium", "high"] = "medium"


class ResponseRequest(Constrained, ChatOptions):
    input: SkipValidation[str | list[dict[str, Any]]] = Field(default_factory=list)
    instructions: str = ""
    """They hold for this response alone."""
    previous_response_id: str = ""
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    max_output_tokens: int | None = None
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    include: list[str] = Field(default_factory=list)
    metadata: dict[str, Any] | None = None
    stream_options: Object | None = None
    client_metadata: Any = None

    def model_post_init(self, context: Any) -> None:
        for name, nothing in _ASKS_FOR_NOTHING.items():
            if self.others.pop(name, nothing) != nothing:
                raise InvalidRequest(name, "is not supported in responses")
        if "message.output_text.logprobs" in self.include:
            raise InvalidRequest("include", "cannot ask for logprobs")
        repeated = self.repeated()
        for name, most in _MOST_BYTES.items():
            checked_json(name, repeated.get(name), most)
        if (layout := self.text.format).type != "text":
            self.response_format = ResponseFormat(type=layout.type, json_schema=layout)
        if self.reasoning.effort:
            self.reasoning_effort = self.reasoning.effort

    def opening(self) -> list[Message]:
        texts = (self.instructions, _VERBOSITIES.get(self.text.verbosity))
        return [{"role": "system", "content": "\n\n".join(filter(None, texts))}] if any(texts) else []

    def repeated(self) -> dict[str, Any]:
        """The fields that a response shows again."""
        given = self.model_dump(include=_REPEATED, by_alias=True, exclude_unset=True)
        return given | {
            name: getattr(self, name)
            for name in ("tools", "tool_choice", "parallel_tool_calls", "truncation")
        }
