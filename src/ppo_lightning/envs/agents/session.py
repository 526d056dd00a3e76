"""One episode of an agent: its key, its calls that await an answer, and its time limit. It runs in the background."""

import asyncio
import inspect
import math
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ppo_lightning.data.record import Record
from ppo_lightning.envs.agents.agent import Agent, Outcome
from ppo_lightning.envs.agents.replies import Reply
from ppo_lightning.envs.agents.requests import ApiError, ChatRequest
from ppo_lightning.envs.agents.server import dead_key
from ppo_lightning.envs.base import SLOW_SECONDS
from ppo_lightning.errors import UserError
from ppo_lightning.user_code.background import BLOCKS_LOOP, Caller, ping_user_loop, timed_out
from ppo_lightning.user_code.calling import Failure
from ppo_lightning.user_code.stopping import GIVEN_UP, is_overdue

MOST_REFUSALS = 100
"""An agent that has had this many calls refused in a row is taken to be in a loop, and is ended."""
BLOCKING_SECONDS = 2
"""An event loop that has not run during a call of this length is taken to be blocked by that call."""
HUNG_UP = (
    "a client has hung up before its reply was ready. A reply waits for a whole batch of calls, so raise the client's "
    "timeout. The call is still trained on, and a retry gets its reply."
)


@dataclass
class Call:
    request: ChatRequest
    answer: Future[Reply | ApiError] = field(default_factory=Future)
    is_abandoned: bool = False
    """Whether the client has hung up before it got the answer."""


class Session:
    def __init__(self, agent: Agent, record: Record, seed: int) -> None:
        self.agent = agent
        self.record = record
        self.seed = seed
        self.outcome: Outcome | Failure | None = None
        """How the agent has ended, once it has."""
        self.last_refusal: ApiError | None = None
        """The latest error that the agent was sent, unless a later call has been answered."""
        self.seconds = 0.0
        """The time that the agent has spent outside its calls."""
        self._idle_s = 0.0
        """The part of `seconds` since the agent's last reply, which is what its time limit applies to."""
        self._refusals = 0
        self._calls: list[Call] = []
        self._taken = 0
        """How many of the calls have been handed to the rollout."""
        self._has_news = asyncio.Event()
        self._running: asyncio.Task[Any] | None = None

    async def ask(self, request: ChatRequest, is_retry: bool) -> Reply:
        """Answer a request. A retry gets the reply to the call that it repeats, which is trained only once."""
        repeated = [call for call in self._calls if (is_retry or call.is_abandoned) and call.request == request]
        if repeated:
            call = next((call for call in repeated if call.is_abandoned), repeated[-1])
        else:
            self._calls.append(call := Call(request))
            self._has_news.set()
        call.is_abandoned = False
        ping = ping_user_loop() if inspect.iscoroutinefunction(self.agent.function) else None
        began_at = time.monotonic()
        try:
            answer = await asyncio.shield(asyncio.wrap_future(call.answer))
        except asyncio.CancelledError:
            call.is_abandoned = True
            if self.outcome is None:
                self.agent.warn_once("hung up", f"{self.record.row.where}: {HUNG_UP}")
            raise
        if ping and not ping.done() and time.monotonic() - began_at > BLOCKING_SECONDS:
            self.agent.warn_once("blocks", BLOCKS_LOOP)
        if isinstance(answer, ApiError):
            self._refusals += 1
            raise answer
        self.last_refusal = None
        self._refusals = 0
        self._idle_s = 0.0
        return answer

    async def next_calls(self, quiet_s: float) -> list[Call]:
        """Wait for the agent's next calls, until no more come for `quiet_s`. Return none once the agent has ended.

        The agent starts at the first use of this method. All earlier calls must have been answered.
        """
        if self._running is None:
            self._start()
        limit = self.agent.on_error.timeout_s or math.inf
        began_at = time.monotonic()
        while self.outcome is None and not self._has_calls:
            waited_from = time.monotonic()
            await self._wait_for_news(min(limit - self._idle_s, 1))
            self._note_waiting(time.monotonic() - waited_from)
            if self.outcome is None and not self._has_calls:
                if is_overdue(began_at):
                    raise UserError(f"An agent has neither called nor ended {GIVEN_UP}")
                if self._idle_s >= limit:
                    self._end(await timed_out(limit))
        if self._refusals >= MOST_REFUSALS:
            self._end(Failure(f"has had {MOST_REFUSALS} calls refused in a row, and was ended: {self.last_refusal}"))
        await self._wait_for_quiet(quiet_s)
        return await self.further_calls(0)

    async def further_calls(self, within_s: float) -> list[Call]:
        """Return the calls that have not been taken yet. If there are none, wait up to `within_s` for one."""
        if self.outcome is None and not self._has_calls:
            await self._wait_for_news(within_s)
        calls = self._calls[self._taken :] if self.outcome is None else []
        self._taken = len(self._calls)
        return calls

    async def close(self) -> None:
        """End the agent if it is still running, and refuse whatever it is still waiting for."""
        if self._running:
            self._end(Failure("was ended with the rollout."))
        for call in self._calls:
            if not call.answer.done():
                call.answer.set_result(dead_key())

    @property
    def _has_calls(self) -> bool:
        return self._taken < len(self._calls)

    def _start(self) -> None:
        self.key = self.agent.server.admit(self)
        self._launch = self.agent.launch(self.record, self.seed, self.key)
        self._caller = Caller()
        self._running = asyncio.create_task(self._run())

    async def _run(self) -> None:
        try:
            answer = await self._caller.call_without_limit(self._launch.result)
            self._end(self.agent.read(answer))
        except BaseException as error:  # Such as an async agent's own cancellation.
            self._end(Failure.of(error))

    def _end(self, outcome: Outcome | Failure) -> None:
        """Only an episode's first outcome counts. A plain function cannot be interrupted, but its key stops working."""
        if self.outcome is None and self._running:
            self.outcome = outcome
            self.agent.server.revoke(self.key)
            self._running.cancel()
            self._launch.kill()
            self._caller.close()
            self._has_news.set()

    def _note_waiting(self, seconds: float) -> None:
        self.seconds += seconds
        self._idle_s += seconds
        if self._idle_s > SLOW_SECONDS:
            still = f"has neither called nor ended for {SLOW_SECONDS} s. reward_errors.timeout_s is the limit."
            self.agent.warn_once("slow", f"{self.record.row.where}: {self.agent.name} {still}")

    async def _wait_for_quiet(self, seconds: float) -> None:
        seen = 0
        while self.outcome is None and seen < len(self._calls) <= self._taken + self.agent.settings.max_turns:
            seen = len(self._calls)
            await self._wait_for_news(seconds)

    async def _wait_for_news(self, seconds: float) -> None:
        """Wait for a new call or for the agent's end, but no longer than `seconds`."""
        self._has_news.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._has_news.wait()
