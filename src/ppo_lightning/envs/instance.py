"""One episode's environment: the user's object and tools, behind one interface. It runs in the background."""

import asyncio
import time
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from ppo_lightning.data.record import Record
from ppo_lightning.envs import protocol
from ppo_lightning.envs.base import SLOW_SECONDS, EnvironmentFailure
from ppo_lightning.envs.environment import Environment
from ppo_lightning.envs.tools import BadCall, Toolbox, check_chosen, methods_as_tools, result_text
from ppo_lightning.text.conversations import Message, message
from ppo_lightning.text.parsing import Turn
from ppo_lightning.user_code.background import Caller
from ppo_lightning.user_code.calling import Failure


class Answer(NamedTuple):
    """What follows one of the policy's turns."""

    messages: list[Message]
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    failed_calls: int = 0
    info: protocol.Info | None = None


class Instance:
    def __init__(self, environment: Environment, record: Record) -> None:
        self.environment = environment
        self.row = record.row
        self.name = environment.name
        self._factory = environment.factory_for(record)
        self.user_object: Any = None
        """The user's environment object, or None if there are only tools."""
        self._chosen_tools = environment.tools_chosen_by(record.row)
        self.tools = Toolbox(environment.tools).only(self._chosen_tools)
        self.seconds = 0.0
        self.reset_info: protocol.Info = {}
        self._reused: Any
        self._reused, self._caller = environment.idle_objects.pop(0) if environment.idle_objects else (None, Caller())
        self._is_sound = True

    @property
    def gives_rewards(self) -> bool:
        return protocol.gives_rewards(self.user_object) and not self.environment.person

    @property
    def columns(self) -> list[str]:
        """The columns of the data that the environment is known to read."""
        return [] if self.user_object is None else protocol.reset_columns(self.user_object)

    async def reset(self, seed: int) -> str:
        """Reset the environment, and return the text to add to the prompt."""
        if self._factory is None:
            return ""
        user_object = await self._call(self.name, self._factory) if self._reused is None else self._reused
        tools = Toolbox([*self.environment.tools, *methods_as_tools(user_object)])
        protocol.check_methods(user_object, self.name, bool(tools.functions))
        check_chosen(self._chosen_tools, tools, self.row)
        self.tools = tools.only(self._chosen_tools)
        self.user_object = user_object
        arguments = deepcopy(protocol.reset_arguments(user_object, self.name, self.row, seed))
        answer = await self._call(f"{self.name}.reset", partial(user_object.reset, **arguments))
        opening, self.reset_info = protocol.read_reset(answer, self.name)
        return opening

    async def answer(self, turn: Turn) -> Answer:
        """Run the turn's tool calls in order or, if it has none, give its content to `step`."""
        if turn.has_broken_call:
            return Answer([_error("That tool call is malformed or incomplete.")], failed_calls=1)
        if calls := turn.calls:
            replies = [await self._use_tool(**call["function"]) for call in calls]
            messages = [
                reply | {"name": call["function"]["name"], "tool_call_id": call["id"]}
                for call, (reply, _) in zip(calls, replies, strict=True)
            ]
            return Answer(messages, failed_calls=sum(has_failed for _, has_failed in replies))
        if not hasattr(self.user_object, "step"):
            return Answer([], terminated=True)
        answer = await self._call(
            f"{self.name}.step",
            partial(self.user_object.step, turn.action, **protocol.step_arguments(self.user_object, turn)),
        )
        step = protocol.read_step(answer, self.name)
        return Answer([message("user", step.observation)], step.reward, step.terminated, step.truncated, info=step.info)

    async def finish(self, asks_for_reward: bool) -> float:
        """Close the environment. Return its reward for the whole episode, or 0 if that is not asked for."""
        try:
            if not (asks_for_reward and hasattr(self.user_object, "get_reward")):
                return 0.0
            method = f"{self.name}.get_reward"
            return protocol.read_reward(await self._call(method, self.user_object.get_reward), method)
        finally:
            # A failure of `close` only warns, since the episode's reward does not depend on it.
            result = (
                await self._attempt("close", self.user_object.close) if protocol.can_close(self.user_object) else None
            )
            if isinstance(result, Failure):
                self.environment.warn_once("close", f"{self.name}.close {result.what}\nThe run continues.")
            if asks_for_reward and self._is_sound and protocol.is_reusable(self.user_object):
                self.environment.used_objects.append((self.user_object, self._caller))
            else:
                self._caller.close()

    async def _use_tool(self, name: str, arguments: dict[str, Any]) -> tuple[Message, bool]:
        """Return the tool's reply, and whether the call has failed."""
        try:
            result = await self._attempt(name, self.tools.bound(name, deepcopy(arguments)))
        except BadCall as mistake:
            return _error(str(mistake)), True
        if not isinstance(result, Failure):
            try:
                return message("tool", result_text(result)), False
            except Exception as error:
                result = Failure(
                    f"returned what cannot be written as JSON: {error}", gist=f"Unwritable result: {error}"
                )
        if result.is_timeout:
            raise self._failure_of(f"the tool {name}", result)
        told = "The model is told such errors, and they count as env/failed_calls."
        self.environment.warn_once(f"tool {name}", f"The tool {name} {result.what}\n{told}")
        return _error(result.gist), True

    async def _call(self, what: str, function: Callable[[], Any]) -> Any:
        result = await self._attempt(what, function)
        if isinstance(result, Failure):
            raise self._failure_of(what, result)
        return result

    async def _attempt(self, what: str, function: Callable[[], Any]) -> Any:
        still = f"{self.row.where}: {what} has not answered in {SLOW_SECONDS} s. reward_errors.timeout_s is the limit."
        async with self.environment.slots:
            start = time.perf_counter()
            notice = asyncio.get_running_loop().call_later(SLOW_SECONDS, self.environment.warn_once, "slow", still)
            try:
                result = await self._caller.call(function, self.environment.on_error.timeout_s)
            finally:
                notice.cancel()
        self.seconds += time.perf_counter() - start
        return result

    def _failure_of(self, what: str, failure: Failure) -> EnvironmentFailure:
        self._is_sound = False
        fix = "Fix it, or raise reward_errors.timeout_s." if failure.is_timeout else "Fix it, and run again."
        return EnvironmentFailure(str(self.row.error(f"{what} {failure.what}\n{fix}")))


def _error(text: str) -> Message:
    return message("tool", result_text({"error": text}))
