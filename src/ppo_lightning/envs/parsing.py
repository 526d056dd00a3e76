"""Finding the tool calls in a turn, with transformers' response parsing."""

import json
import re
from contextlib import suppress
from typing import Any

from ppo_lightning.data.conversations import Message, message
from ppo_lightning.data.formatter import Formatter
from ppo_lightning.data.messages import REASONING_KEYS
from ppo_lightning.data.tools import CALL_TAGS, call_of
from ppo_lightning.envs.tools import BadCall
from ppo_lightning.errors import UserError
from ppo_lightning.sequences import shared_length

MALFORMED = "That tool call is malformed."


def _response_template(calls: dict[str, Any]) -> dict[str, Any]:
    """Text in a `<think>` section is no call, whatever it says."""
    thoughts = {"open": "<think>", "close": "</think>", "content": "text"}
    text = {"content": "text", "repeats": True, "join": "\n"}
    fields = {"reasoning_content": thoughts, "tool_calls": calls | {"repeats": True}, "content": text}
    return {"start_anchor_pattern": r"(?=<think>\s*\Z)|\Z(?<!<think>\s*)", "fields": fields}


USUAL_TEMPLATES = [
    # Hermes, Qwen3, and the stated format
    _response_template(
        {"open": CALL_TAGS[0], "close": CALL_TAGS[1], "content": "json", "transform": {"function": "{content}"}}
    ),
    # Qwen3.5 and Qwen3-Coder
    _response_template(
        {
            "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>]*)>",
            "close_pattern": r"</function>\s*</tool_call>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        }
    ),
    # Llama 3
    _response_template(
        {
            "open_pattern": r'\{\s*"name":\s*"(?P<name>[^"]*)",\s*"parameters":',
            "close_pattern": r"\}\s*\Z",
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        }
    ),
]
"""For tokenizers that have no `response_template` of their own."""

_PROBE = {"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}, "required": ["text"]}
_PROBE_TOOLS = [{"type": "function", "function": {"name": "echo", "description": "Repeats.", "parameters": _PROBE}}]


class CallParser:
    def __init__(self, formatter: Formatter) -> None:
        """Choose the response template that reads back a call as the chat template writes it."""
        self.tokenizer, template = formatter.tokenizer, formatter.with_variables({"tools": _PROBE_TOOLS}).template
        question, call = [message("user", "?")], {"id": "call00001"} | call_of("echo", {"text": "a b"})
        prompt = template.prompt(question)
        whole = template.render([*question, message("assistant", "") | {"tool_calls": [call]}])
        # `<think>` in the one and `<tool_call>` in the other begin alike.
        opened = re.sub(r"<[^<>]*\Z", "", whole[: shared_length(prompt, whole)])
        turn = formatter.before_turn_end(whole[len(opened) :])
        for candidate in filter(None, [getattr(self.tokenizer, "response_template", None), *USUAL_TEMPLATES]):
            self.template = candidate
            with suppress(BadCall):
                calls = self.message_of(turn, opened, _PROBE_TOOLS).get("tool_calls", ())
                if [own["function"] for own in calls] == [call["function"]]:
                    return
        raise UserError(
            f"The chat template writes a tool call as {turn!r}, and the tokenizer has no response_template that reads "
            "it. Add one to its tokenizer_config.json, or give another template as data.chat_template."
        )

    def message_of(self, turn: str, prompt: str, tools: list[dict[str, Any]]) -> Message:
        """Return the assistant's message for the text of a `turn`. Without a call, that is all its content."""
        try:
            parsed = self.tokenizer.parse_response(turn, self.template, prefix=prompt, tools=tools)
            functions = [call["function"] for call in parsed.get("tool_calls") or ()]
            calls = [call_of(function["name"], function.get("arguments") or {}) for function in functions]
            json.dumps(calls, ensure_ascii=False).encode()  # JSON can spell half a character, which no text holds.
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise BadCall(MALFORMED) from None
        if not all(
            isinstance(x["function"]["name"], str) and isinstance(x["function"]["arguments"], dict) for x in calls
        ):
            raise BadCall(MALFORMED)
        if not calls:
            return message("assistant", turn)
        thoughts = {name: parsed[name] for name in REASONING_KEYS if parsed.get(name)}
        return message("assistant", (parsed.get("content") or "").strip()) | thoughts | {"tool_calls": calls}
