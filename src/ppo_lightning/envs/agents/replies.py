"""The policy's turn as the endpoint sends it, whole or as a stream."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from ppo_lightning.text.conversations import Message, reasoning_in
from ppo_lightning.text.parsing import Turn

CREATED = 0
"""Every reply has this time, so that nothing that an agent sees differs in a resumed run."""


class Reply(NamedTuple):
    id: str
    model: str
    turn: Turn
    prompt_tokens: int
    completion_tokens: int

    def is_repeated_by(self, sent_back: Message) -> bool:
        """Tell whether a later request holds this turn unchanged.

        Clients drop the reasoning or put it back between its tags, strip white space, and add the stop string again.
        """
        turn = self.turn
        contents = {text.strip() for own in (turn.content, turn.text, turn.tagged) for text in (own, own + turn.stop)}
        return (
            sent_back["role"] == "assistant"
            and sent_back["content"].strip() in contents
            and reasoning_in(sent_back).strip() in ("", turn.reasoning)
            and [call["function"] for call in sent_back.get("tool_calls", ())] == [x["function"] for x in turn.calls]
        )

    def whole(self) -> dict[str, Any]:
        choice = {"message": self._message, "finish_reason": self._finish_reason}
        return self._response("chat.completion", choice) | {"usage": self._usage}

    def events(self, with_usage: bool) -> Iterator[str]:
        """Yield the server-sent events of a stream: the role, reasoning, content, each call, and the end."""
        message = self._message
        deltas: list[dict[str, Any]] = [{"role": "assistant", "content": ""}]
        if self.turn.reasoning:
            deltas.append({"reasoning_content": self.turn.reasoning, "reasoning": self.turn.reasoning})
        if self.turn.content:
            deltas.append({"content": self.turn.content})
        deltas += [{"tool_calls": [call | {"index": n}]} for n, call in enumerate(message.get("tool_calls", ()))]
        choices: list[dict[str, Any]] = [{"delta": delta, "finish_reason": None} for delta in deltas]
        choices.append({"delta": {}, "finish_reason": self._finish_reason})
        chunks = [self._response("chat.completion.chunk", choice) for choice in choices]
        if with_usage:
            chunks.append(self._response("chat.completion.chunk") | {"usage": self._usage})
        for data in (*map(json.dumps, chunks), "[DONE]"):
            yield f"data: {data}\n\n"

    def _response(self, kind: str, *choices: dict[str, Any]) -> dict[str, Any]:
        listed = [{"index": 0, "logprobs": None, **choice} for choice in choices]
        return {"id": self.id, "object": kind, "created": CREATED, "model": self.model, "choices": listed}

    @property
    def _message(self) -> dict[str, Any]:
        turn = self.turn
        message: dict[str, Any] = {"role": "assistant", "content": turn.content or (None if turn.calls else "")}
        if turn.reasoning:  # Servers differ in what they call it.
            message |= {"reasoning_content": turn.reasoning, "reasoning": turn.reasoning}
        if turn.calls:
            message["tool_calls"] = [
                call | {"function": _with_json_arguments(**call["function"])} for call in turn.calls
            ]
        return message

    @property
    def _finish_reason(self) -> str:
        if self.turn.finish == "length":
            return "length"
        return "tool_calls" if self.turn.calls else "stop"

    @property
    def _usage(self) -> dict[str, int]:
        total = self.prompt_tokens + self.completion_tokens
        return {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens, "total_tokens": total}


def _with_json_arguments(name: str, arguments: dict[str, Any]) -> dict[str, str]:
    return {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
