"""The tokens that go between two of the policy's turns.

An episode is never rendered as a whole, since a template may rewrite earlier turns and a tokenizer may split them
differently. The template is shown a made-up conversation, and what it writes after the assistant's turn is appended.
"""

from collections.abc import Callable, Sequence
from itertools import takewhile

from ppo_lightning.errors import UserError
from ppo_lightning.text.chat_template import MARK
from ppo_lightning.text.conversations import Message, message
from ppo_lightning.text.family import QUESTION, REPLY
from ppo_lightning.text.formatter import Formatter
from ppo_lightning.text.sequences import shared_length
from ppo_lightning.text.shortening import LONGEST_TOKEN, most_that_fits
from ppo_lightning.text.tools import call_of


def ids_after(last_token: int, answers: Sequence[Message], formatter: Formatter, eos_ids: set[int]) -> list[int]:
    """Return the tokens that close the turn (unless `last_token` did), hold the answers, and open the next turn."""
    ids = formatter.encode(_text_after(answers, formatter), is_continued=True)
    special = formatter.family.special_ids
    place = next((place for place, id_ in enumerate(ids[:2]) if id_ in special), None)
    if place is None or last_token not in eos_ids:
        return ids
    # Any EOS replaces the template's end of turn, unless that token opens the next turn and so has text after it.
    following = next((id_ for id_ in ids[place + 1 :] if formatter.decode([id_]).strip()), None)
    return ids[place + 1 :] if last_token == ids[place] or following in special else ids


def _text_after(answers: Sequence[Message], formatter: Formatter) -> str:
    template = formatter.template
    turn = REPLY
    is_call = _is_result(answers[0])
    if is_call:
        # The answer to a malformed call has neither an id nor a name.
        results = [{"tool_call_id": "call00000", "name": "tool"} | answer for answer in takewhile(_is_result, answers)]
        answers = [*results, *answers[len(results) :]]
        calls = [{"id": result["tool_call_id"]} | call_of(result["name"], {"text": MARK}) for result in results]
        turn = message("assistant", "") | {"tool_calls": calls}
    *marks, closing = template.render([QUESTION, turn]).split(MARK)  # A template may write only the first call.
    *before, text = template.prompt([QUESTION, turn, *answers]).split(MARK, len(marks))
    if not before:
        raise UserError("The chat template leaves out the assistant's turns. Give another as data.chat_template.")
    if not is_call:
        return text
    # The rest of the made-up call is not part of what follows it.
    end = formatter.family.call_end
    if end is not None and formatter.decode([end]) in text:
        return text[text.index(formatter.decode([end])) :]
    return text[shared_length(closing, text) :]


def _is_result(answer: Message) -> bool:
    return answer["role"] == "tool"


def without_middles(answers: list[Message], size: Callable[[list[Message]], int], room: int) -> list[Message] | None:
    """Shorten the answers to `room` by removing the middle of long ones. Return None if they cannot fit."""

    def keeping(characters: int) -> list[Message]:
        return [turn | {"content": without_middle(turn["content"], characters)} for turn in answers]

    most = min(max(len(turn["content"]) for turn in answers), LONGEST_TOKEN * room)
    if size(keeping(most)) <= room:
        return keeping(most)
    characters = most_that_fits(most, lambda characters: size(keeping(characters)) <= room)
    return keeping(characters) if characters else None


def without_middle(text: str, characters: int) -> str:
    """Return the start and the end of a text, with a mark that tells the model how much is left out."""
    mark = f"\n[{len(text) - characters} characters left out]\n"
    if len(text) <= characters + len(mark):
        return text
    return text[: characters - characters // 2] + mark + text[len(text) - characters // 2 :]
