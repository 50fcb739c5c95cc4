"""What Anthropic's two routes take."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field

from moray_coordinator.chat.conversation import MAX_MESSAGES, MAX_TOOLS, Chat, NamedTool
from moray_coordinator.errors import InvalidRequest
from moray_coordinator.frontends.anthropic.blocks import Blocks, Text, Turn, chat_messages
from moray_coordinator.frontends.http.body import Body, Frozen, Object
from moray_coordinator.frontends.http.options import Generating, note_hosted_tool
from moray_coordinator.text.grammar import Constraint

_HOSTED_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class OfferedTool(Object):
    type: str = "custom"
    name: str
    description: str = ""
    input_schema: dict[str, Any] = Field(default_factory=dict)
    input_examples: list[dict[str, Any]] = Field(default_factory=list, fail_fast=True)
    strict: bool = False

    def as_function(self) -> dict[str, Any]:
        examples = [f"Example: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples]
        described = {"name": self.name, "description": "\n".join([self.description, *examples])}
        return {"function": described | {"parameters": self.input_schema, "strict": self.strict}}


class ToolChoice(Frozen):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Object):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class OutputFormat(Object):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Frozen):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class MessagesPrompt(Body):
    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Blocks[Text] = Field(default_factory=list)
    tools: list[OfferedTool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = None
    """When absent, the model does as its template says."""
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    mcp_servers: list[Any] = Field(default_factory=list, max_length=0)
    cache_control: Any = None
    """Not needed: every prefix is cached."""
    context_management: Any = None
    """Not applied: the model sees all that was sent."""

    def model_post_init(self, context: Any) -> None:
        if "thread" in self.others:
            raise InvalidRequest("thread", "is not supported: send the whole conversation each time")

    def chat(self) -> Chat:
        messages, choice = list(chat_messages(self.system, self.messages)), self.tool_choice
        is_prefilled = self.messages[-1].role == "assistant" and not messages[-1]["tool_calls"]
        if is_prefilled and not (messages[-1]["content"] or messages[-1]["reasoning"]):
            messages, is_prefilled = messages[:-1], False
        switches = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        return Chat(
            messages,
            tools=[tool.as_function() for tool in self.tools if _is_function(tool)],
            tool_choice=NamedTool(choice.name) if choice.type == "tool" else _TOOL_CHOICES[choice.type],
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            reasoning_effort=self.output_config.effort,
            chat_template_kwargs=switches | self.chat_template_kwargs,
            continue_final_message=is_prefilled,
        )


class MessagesRequest(Generating, MessagesPrompt):
    max_tokens: int
    stop_sequences: list[str] | None = Field(default=None, fail_fast=True)
    output_format: OutputFormat | None = None
    """The beta's name for output_config.format."""

    def constraint(self) -> Constraint | None:
        layout = self.output_config.format or self.output_format
        return Constraint("json_schema", layout.definition, "output_config.format") if layout else None

    def options(self) -> dict[str, Any]:
        if unfit := sorted(self.others.keys() & {"n", "logprobs", "prompt_logprobs", "compaction"}):
            raise InvalidRequest(unfit[0], "is not supported in messages")
        # Some models have no switch, and can only have their thoughts closed at once.
        budget = self.thinking and (0 if self.thinking.type == "disabled" else self.thinking.budget_tokens)
        options = {
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "thinking_token_budget": budget,
        }
        return {name: value for name, value in options.items() if value is not None}


def _is_function(tool: OfferedTool) -> bool:
    if tool.type == "custom":
        return True
    hosted = next((kind for kind in _HOSTED_TOOLS if tool.type.startswith(kind)), None)
    if hosted is None:
        raise InvalidRequest("tools", f"cannot hold {tool.type!a:.100}, whose schema only Claude knows")
    note_hosted_tool(hosted)
    return False
