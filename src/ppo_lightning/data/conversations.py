"""Conversations: reading the ways in which people store them, and the plain format for models that have none."""

import json
import re
from typing import Any

from ppo_lightning.config.groups import Roles
from ppo_lightning.data.rows import MISSING, Row, lookup

Message = dict[str, Any]
Text = str | list[Message]

SPEAKERS = {
    "user": "user",
    "human": "user",
    "prompter": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "system": "system",
    "tool": "tool",
}
SPEAKER_KEYS = ("role", "from", "speaker", "sender")
CONTENT_KEYS = ("content", "value", "text", "message")


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def read_messages(turns: list[Any], roles: Roles, row: Row) -> list[Message]:
    """Return `role` and `content` messages. Several in a row from one speaker become one turn."""
    speakers = SPEAKERS | {name.lower(): role for role, name in vars(roles).items() if name}
    messages: list[Message] = []
    for turn in turns:
        speaker = first_field(turn, *SPEAKER_KEYS)
        content = first_field(turn, *CONTENT_KEYS)
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(part["text"] for part in content)
        if first_field(turn, "tool_calls", "function_call"):
            raise row.error("a message has tool calls, which are not read. Write them into its content as text.")
        if not isinstance(speaker, str) or not isinstance(content, str):
            raise row.error('a message is not of the form {"role": "user", "content": "text"}. Mend it.')
        if (role := speakers.get(speaker.strip().lower())) is None:
            raise row.error(f"who is {speaker!r}? Set data.roles.user and data.roles.assistant to the speakers.")
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += "\n" + content
        else:
            messages.append(message(role, content))
    return messages


def is_transcript(text: Text) -> bool:
    """Tell whether `text` is a conversation written out as `Human: ...`, `Assistant: ...`."""
    return isinstance(text, str) and text.lstrip().startswith("Human:") and "\nAssistant:" in text


def as_messages(prompt: Text) -> list[Message]:
    """Return a prompt as the conversation that the assistant is to continue."""
    if not isinstance(prompt, str):
        return prompt
    if not (is_transcript(prompt) and prompt.rstrip().endswith("Assistant:")):
        return [message("user", prompt)]
    gap = "\n\n" if "\n\nAssistant:" in prompt else "\n"
    _, *parts = re.split(rf"(?:\A\s*|{gap})(Human|Assistant): ?", prompt)
    turns = zip(parts[:-2:2], parts[1:-2:2], strict=True)
    return [message(SPEAKERS[speaker.lower()], content) for speaker, content in turns]


def plain_text(prompt: Text, completion: str | None = None) -> str:
    """Return a prompt, and any completion, for a person or another model to read."""
    if isinstance(prompt, str):
        return prompt + (completion or "")
    turns = prompt if completion is None else [*prompt, message("assistant", completion)]
    return "\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)


def plain_chat_template(roles: Roles, opening: str, turn_end: str, closing: str) -> str:
    """Return a chat template that writes a `Human: ...`, `Assistant: ...` transcript.

    `opening` and `closing` go around the whole, and `turn_end` after each of the assistant's turns.
    """
    names = {"user": roles.user or "Human", "assistant": roles.assistant or "Assistant"}

    def literal(value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    return (
        f"{{% set names = {literal(names)} %}}{{{{ {literal(opening)} }}}}"
        "{% for message in messages %}"
        "{{ names.get(message.role, message.role | title) + ': ' + message.content }}"
        f"{{% if message.role == 'assistant' %}}{{{{ {literal(turn_end)} }}}}{{% endif %}}"
        "{% if add_generation_prompt or not loop.last %}{{ '\\n\\n' }}{% endif %}"
        "{% endfor %}"
        f"{{{{ names.assistant + ':' if add_generation_prompt else {literal(closing)} }}}}"
    )


def first_field(turn: Any, *names: str) -> Any:
    return next((value for name in names if (value := lookup(turn, name)) is not MISSING), None)
