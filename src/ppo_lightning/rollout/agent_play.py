"""The episode loop of an agent, which calls the policy where an environment would be called."""

import sys
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch

from ppo_lightning.data.record import Record
from ppo_lightning.engines.engine import Engine, Generation
from ppo_lightning.engines.runner import GRACE_SECONDS, Pacing, suspend
from ppo_lightning.engines.sampler import Sampler
from ppo_lightning.envs.agents.agent import Agent
from ppo_lightning.envs.agents.requests import ApiError
from ppo_lightning.envs.agents.session import Call, Session
from ppo_lightning.errors import UserError
from ppo_lightning.rollout.agent_outcome import conclude, failure_of
from ppo_lightning.rollout.conversation import with_tools
from ppo_lightning.rollout.episode import Episode
from ppo_lightning.rollout.play import EpisodeStart
from ppo_lightning.rollout.trace import Prepared, Trace
from ppo_lightning.text.escaping import unescaped
from ppo_lightning.text.formatter import Formatter
from ppo_lightning.user_code.background import in_background

T = TypeVar("T")

QUIET_SECONDS = 0.005
"""Calls that follow each other this closely are decoded together."""
ROUND_SECONDS = 0.1
"""The least time before a reply. A real model takes longer anyway, and parallel calls need it to arrive."""
SPARE_SECONDS = 5.0
"""How long a rollout waits in all for slow agents, such as programs that are starting, to keep its batches the same."""


def play_agents(
    agent: Agent,
    sampler: Sampler[Engine],
    starts: Sequence[EpisodeStart],
    max_tokens: int,
    idle_timer: Callable[[], AbstractContextManager[Any]],
) -> list[Episode]:
    """Run the agent once for each start, all together. `max_tokens` limits a call's prompt and its reply."""
    traces = [Trace(agent, sampler.of_source(start.prompt.record.source), start, max_tokens) for start in starts]
    sessions = [Session(agent, start.prompt.record, start.env_seed) for start in starts]
    # An agent may be waiting for another, as at a semaphore, so decoding cannot wait for every first call.
    pacing = Pacing(awaits_starts=False, at_once=agent.at_once, spare_s=SPARE_SECONDS)
    with _serving(agent, sessions, max_tokens):
        return sampler.engine.run([*map(play_agent, sessions, traces)], idle_timer, pacing)


async def play_agent(session: Session, trace: Trace) -> Episode:
    """Answer the agent's calls in rounds, until it ends.

    A round has the calls that are made before any of them is answered. No call of a round can depend on another, so
    they are put in an order that depends on their tokens alone, and not on which of them arrived first.
    """
    quiet_s = GRACE_SECONDS if torch.are_deterministic_algorithms_enabled() else QUIET_SECONDS
    while calls := await _background(session.next_calls(quiet_s)):
        ends_at = time.monotonic() + ROUND_SECONDS
        trace.last_limit = ""
        sampled: list[tuple[Prepared, Generation, Call]] = []
        while calls:
            accepted = _accepted(calls, trace)
            generations = await trace.sampler.engine.generate_together([prepared.request for prepared, _ in accepted])
            sampled += [(prepared, x, call) for (prepared, call), x in zip(accepted, generations, strict=True)]
            calls = await _background(session.further_calls(ends_at - time.monotonic() if sampled else 0))
        for prepared, generation, call in sorted(sampled, key=lambda each: _place(each[0])):
            call.answer.set_result(trace.add(prepared, generation))
    conclude(session, trace)
    return trace.episode


def first_call(agent: Agent, record: Record, formatter: Formatter) -> str:
    """Return the text that the policy would get for a row, from an agent that is ended at its first call."""
    session = Session(agent, record, seed=0)
    with _serving(agent, [session], None):
        calls = in_background(session.next_calls(QUIET_SECONDS)).result()
    if not calls:
        raise UserError(failure_of(session, has_called=False))
    chat = calls[0].request
    template = with_tools(formatter, record, chat.tools, chat.variables).template
    return unescaped(template.render(chat.conversation, add_generation_prompt=True))


@contextmanager
def _serving(agent: Agent, sessions: Sequence[Session], max_tokens: int | None) -> Iterator[None]:
    async def close() -> None:
        for session in sessions:
            await session.close()

    with agent.serving(None if max_tokens == sys.maxsize else max_tokens):
        try:
            yield
        finally:
            in_background(close()).result()


async def _background(work: Coroutine[Any, Any, T]) -> T:
    return await suspend(in_background(work))


def _accepted(calls: Sequence[Call], trace: Trace) -> list[tuple[Prepared, Call]]:
    """Return the calls that can be answered, in their order. The others are refused at once."""
    accepted = []
    for call in calls:
        try:
            accepted.append((trace.prepare(call.request), call))
        except ApiError as refusal:
            call.answer.set_result(refusal)
    return sorted(accepted, key=lambda each: _place(each[0]))


def _place(call: Prepared) -> tuple[Sequence[int], int]:
    return call.request.prompt, call.request.seed
