"""The fields that OpenAI's routes share."""

from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation

from moray_coordinator.chat.conversation import AllowedTools, Chat, NamedTool
from moray_coordinator.errors import InvalidRequest
from moray_coordinator.frontends.http.body import Body, Frozen
from moray_coordinator.frontends.http.options import Generating
from moray_coordinator.text.grammar import ANY_OBJECT, MAX_CONSTRAINT_BYTES, Constraint
from moray_coordinator.text.json_values import parse_json

_Schema = dict[str, Any] | Annotated[str, Field(max_length=MAX_CONSTRAINT_BYTES)]
_KINDS: dict[str, Any] = {"json": "json_schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}


class StreamOptions(Frozen):
    include_usage: bool = False
    """Adds a last event with no choices."""
    continuous_usage_stats: bool = False
    """With include_usage, adds the usage so far to every event."""


class JsonSchema(Frozen):
    definition: dict[str, Any] | None = Field(default=None, alias="schema")


class ResponseFormat(Frozen):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema = JsonSchema()


class StructuredOutputs(Frozen):
    json_schema: _Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: SkipValidation[list[str] | None] = None
    grammar: str | None = None
    """In Lark or GBNF syntax."""


class Constrained(Generating):
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: _Schema | None = None
    guided_regex: str | None = None
    guided_choice: SkipValidation[list[str] | None] = None
    guided_grammar: str | None = None

    def constraint(self) -> Constraint | None:
        layout, outputs, found = self.response_format, self.structured_outputs, []
        if layout.type != "text":
            schema = layout.json_schema.definition if layout.type == "json_schema" else ANY_OBJECT
            found.append(Constraint("json_schema", schema, "response_format"))
        if outputs.json_object:
            found.append(Constraint("json_schema", ANY_OBJECT, "structured_outputs.json_object"))
        for key, kind in _KINDS.items():
            given = {
                f"structured_outputs.{key}": getattr(outputs, kind),
                f"guided_{key}": getattr(self, f"guided_{key}"),
            }
            for field, value in given.items():
                if key == "json" and isinstance(value, str):
                    value = parse_json(field, value)
                found += [] if value is None else [Constraint(kind, value, field)]
        for name, value in outputs.others.items():
            if value and name != "disable_fallback":
                raise InvalidRequest(f"structured_outputs.{name!s:.100}", "is not supported")
        if len(found) > 1:
            raise InvalidRequest(found[1].field, f"cannot go with {found[0].field}")
        return found[0] if found else None


class WithChoices(Constrained):
    stream_options: StreamOptions = StreamOptions()
    best_of: int = 1
    """Only 1, or the same as n."""
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    """Names the tokens in logprobs by their ids."""

    def model_post_init(self, context: Any) -> None:
        if self.best_of not in (1, self.others.get("n")):
            raise InvalidRequest("best_of", "is not supported")


class ChatOptions(Body):
    """`check_chat` checks these for every protocol."""

    tools: SkipValidation[list[dict[str, Any]]] = Field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def chat(self, **given: Any) -> Chat:
        """`given` outweighs the body's own fields."""
        fields = {
            name: getattr(self, name) for name in Chat.__dataclass_fields__ if name in self.model_fields_set
        }
        match self.tool_choice:
            case {"function": {"name": str(name)}, **rest} if rest.get("type", "function") == "function":
                fields["tool_choice"] = NamedTool(name)
            case {"allowed_tools": {"mode": str(mode), "tools": list(allowed)}}:
                fields["tool_choice"] = AllowedTools(list(map(_function_name, allowed)), mode)
        fields.setdefault("messages", [])
        return Chat(**fields | given)


class ChatFields(ChatOptions):
    messages: SkipValidation[list[dict[str, Any]]] = Field(default_factory=list)


def _function_name(tool: Any) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    raise InvalidRequest("tool_choice", "must give each allowed function's name")
