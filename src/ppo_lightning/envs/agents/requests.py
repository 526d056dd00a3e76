"""A request for a chat completion: what the endpoint accepts, and why it refuses the rest."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from ppo_lightning.text.conversations import REASONING_KEYS, Message, message
from ppo_lightning.text.tools import call_of

MOST_STOPS = 16
LONGEST_STOP = 256

SAMPLING_FIELDS = {
    "temperature": 1,
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
}
"""The fields that the run's `sampling` settings override, each with the value at which it has no effect."""
BOOKKEEPING_FIELDS = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
)
"""The fields that have no bearing on a completion, on OpenAI's servers either."""
_CONSTRAINED = "the policy must be free to write any text, since that is the distribution that is trained"
_UNSUPPORTED = {
    "n": ((1,), "A call gives one choice. Make several calls, which may run at the same time."),
    "response_format": (({"type": "text"},), f"A format cannot be enforced: {_CONSTRAINED}. Ask for it in the prompt."),
    "logit_bias": (({},), f"Tokens cannot be favoured or banned: {_CONSTRAINED}."),
    "logprobs": ((False,), "The endpoint does not return log-probabilities."),
    "top_logprobs": ((0,), "The endpoint does not return log-probabilities."),
    "modalities": ((["text"],), "The policy writes only text."),
    "functions": ((), "Describe the functions under `tools`."),
    "function_call": ((), "Describe the functions under `tools`."),
}
"""The values of a field that ask for nothing, and what to say of any other value."""


class ApiError(Exception):
    """An error in OpenAI's form, for the agent to read."""

    def __init__(self, text: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(text)
        self.status = status
        self.body = {"error": {"message": text, "type": "invalid_request_error", "param": param, "code": code}}


class _Function(BaseModel):
    name: str
    arguments: dict[str, Any]

    @field_validator("arguments", mode="before")
    @classmethod
    def _from_json(cls, arguments: Any) -> Any:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments


class _ToolCall(BaseModel):
    id: str
    function: _Function


class _Message(BaseModel):
    """Further fields are ignored, since clients send back all that a reply's class has, such as `annotations`."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
                kind = part.get("type") if isinstance(part, dict) else type(part).__name__
                raise ValueError(f"the policy reads only text, and this has a part of type {kind}")
        return "\n".join(part["text"] for part in content)

    @model_validator(mode="after")
    def _check_content(self) -> "_Message":
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self, tool_names: dict[str, str]) -> Message:
        calls = [{"id": x.id} | call_of(x.function.name, x.function.arguments) for x in self.tool_calls or ()]
        fields = {
            REASONING_KEYS[0]: self.reasoning_content or self.reasoning,
            "tool_calls": calls,
            "name": self.name or tool_names.get(self.tool_call_id or ""),
            "tool_call_id": self.tool_call_id,
        }
        role = "system" if self.role == "developer" else self.role
        return message(role, self.content or "") | {name: value for name, value in fields.items() if value}


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: list[_Message] = Field(min_length=1)
    model: str = "policy"
    tools: list[dict[str, Any]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    stop: list[Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]] = Field([], max_length=MOST_STOPS)
    max_tokens: int | None = Field(None, gt=0)
    max_completion_tokens: int | None = Field(None, gt=0)
    seed: int | None = None
    stream: bool = False
    stream_options: dict[str, Any] = {}
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, body: Any) -> Any:
        return {name: value for name, value in body.items() if value is not None} if isinstance(body, dict) else body

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("tools")
    @classmethod
    def _check_tools(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        functions = (tool.get("function") for tool in tools)
        if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
            raise ValueError('each tool must be of the form {"type": "function", "function": {"name": …}}')
        return tools

    @field_validator("tool_choice")
    @classmethod
    def _check_choice(cls, choice: Any) -> Any:
        if choice not in ("auto", "none"):
            raise ValueError(f'a call cannot be forced: {_CONSTRAINED}. Have the client send tool_choice="auto"')
        return choice

    @property
    def conversation(self) -> list[Message]:
        """The messages as chat templates take them."""
        names = {call.id: call.function.name for turn in self.messages for call in turn.tool_calls or ()}
        return [turn.for_template(names) for turn in self.messages]

    @property
    def variables(self) -> dict[str, Any]:
        """The request's variables for the chat template."""
        return self.chat_template_kwargs | (
            {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        )

    @property
    def sampling(self) -> dict[str, Any]:
        asked = {name: value for name, value in (self.model_extra or {}).items() if name in SAMPLING_FIELDS}
        return asked | {"top_k": 0} if asked.get("top_k") == -1 else asked  # To vLLM, both mean all tokens.


def read_request(body: bytes) -> ChatRequest:
    """Raise an `ApiError` for a request that is malformed, or that asks for what the endpoint cannot do."""
    try:
        request = ChatRequest.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors()[0]
        param = ".".join(map(str, problem["loc"]))
        reason = problem["msg"].removeprefix("Value error, ")
        raise ApiError(f"{param or 'The request'} is not valid: {reason}.", param or None, "invalid_value") from None
    for name, value in (request.model_extra or {}).items():
        harmless, advice = _UNSUPPORTED.get(name, ((), "Remove it."))
        if name not in (*SAMPLING_FIELDS, *BOOKKEEPING_FIELDS) and value not in harmless:
            raise ApiError(f"{name}={value!r:.100} is not supported. {advice}", name, "unsupported_parameter")
    return request
