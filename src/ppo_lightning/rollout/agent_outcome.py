"""What an agent's end means for its episode: a reward, a truncation, or a failure."""

from ppo_lightning.envs.agents.agent import Outcome
from ppo_lightning.envs.agents.requests import ApiError
from ppo_lightning.envs.agents.session import Session
from ppo_lightning.errors import UserError
from ppo_lightning.rollout.trace import Trace
from ppo_lightning.user_code.calling import Failure
from ppo_lightning.user_code.stopping import is_stopping

QUOTED_CHARACTERS = 40
"""A failure that has this much of a refusal's message is that refusal, in whatever a client or framework wraps it."""


def conclude(session: Session, trace: Trace) -> None:
    agent = session.agent
    episode = trace.episode
    interaction = trace.interaction
    outcome = session.outcome
    limit = trace.last_limit
    if isinstance(outcome, Failure) and is_stopping():
        raise UserError("An agent has failed after the signal, which may have reached it, so this step is given up.")
    without_reward = Outcome(agent.on_error.score or 0.0, {})

    # The policy has caused an error at a limit, so it must not stop the run.
    raised = [name for name, refusal in trace.at_limits.items() if _quotes(outcome, refusal)]
    if raised and episode.spans:
        limit = raised[0]
        outcome = without_reward
        ended = f"{agent.name} has ended with the error at {limit}."
        agent.warn_once(limit, f"{episode.row}: {ended} Such episodes are truncated, and earn {outcome.reward:g}.")
    if not (isinstance(outcome, Outcome) and episode.spans):
        interaction.failure = failure_of(session, has_called=bool(episode.spans))
        agent.raise_unless_tolerated(interaction.failure)
        outcome = without_reward

    if limit:
        interaction.is_truncated = True
        episode.finish = "length"
        episode.explanation.limit = limit
    if episode.spans:
        episode.rewards[-1] = outcome.reward or 0.0
    if outcome.info:
        episode.explanation.info = [*({} for _ in episode.spans[1:]), outcome.info]
    interaction.gives_rewards = outcome.reward is not None
    interaction.seconds = session.seconds
    episode.explanation.add_reference(session.record, agent.columns)


def failure_of(session: Session, has_called: bool) -> str:
    """Say how an agent has failed, and what to do about it."""
    outcome = session.outcome
    refusal = session.last_refusal
    what = outcome.what if isinstance(outcome, Failure) else "ended without calling the policy."
    lines = [f"{session.agent.name} {what}"]
    if refusal and not _quotes(outcome, refusal):
        lines.append(f"Its last request was refused: {refusal}")
    if isinstance(outcome, Failure) and outcome.is_timeout:
        lines.append("Fix it, or raise reward_errors.timeout_s.")
    elif isinstance(outcome, Failure) or has_called or refusal:
        lines.append("Fix it, and run again.")
    else:
        lines.append(session.agent.how_to_call)
    return str(session.record.row.error("\n".join(lines).replace(session.key, "(the key)")))


def _quotes(outcome: Outcome | Failure | None, refusal: ApiError) -> bool:
    # The client's message is the repr of a dict, in which a quotation mark may be escaped.
    return isinstance(outcome, Failure) and str(refusal)[:QUOTED_CHARACTERS] in outcome.what.replace("\\", "")
