"""Scoring finished episodes, and putting each part of a reward on the token that earned it."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from difflib import SequenceMatcher

from torch import Tensor

from ppo_lightning.data.examples import Prompt
from ppo_lightning.data.record import Record
from ppo_lightning.engines.engine import Engine
from ppo_lightning.engines.sampler import Sampler
from ppo_lightning.rewards.answers import RewardResult, Span
from ppo_lightning.rewards.prefixes import PrefixScores
from ppo_lightning.rewards.scores import Scores
from ppo_lightning.rewards.terms import RewardTerms
from ppo_lightning.rewards.true_reward import TrueReward
from ppo_lightning.rollout.episode import Episode
from ppo_lightning.rollout.explanation import USUAL_REFERENCES
from ppo_lightning.text.parsing import parse_text


def score_episodes(
    reward: RewardTerms, sampler: Sampler[Engine], prompts: Sequence[Prompt], episodes: Sequence[Episode]
) -> Scores:
    """Score the episodes, and update their rewards: a span's score goes to its last token, and the rest to the end."""
    records = records_of(prompts, episodes)
    of_environment = [
        _environment_result(episode, reward.on_error.score) for episode in episodes if episode.interaction
    ]
    scores = reward.score(records, [record.completion for record in records], of_environment or None)
    for episode, total, spans in zip(episodes, scores.standardised.tolist(), scores.spans, strict=True):
        if math.isnan(total) or not episode.spans:
            continue
        for span in spans:
            episode.rewards[_last_token(span, episode, sampler)] += span.score
        episode.rewards[-1] = total - sum(episode.rewards[:-1])
    for episode, of_models in zip(episodes, scores.prefixes, strict=True):
        episode.prefix_rewards = _prefix_rewards(episode, of_models, sampler)
    columns = reward.columns
    for prompt, episode, reasons in zip(prompts, episodes, scores.reasons, strict=True):
        episode.explanation.reasons = reasons
        episode.explanation.add_reference(prompt.record, columns)
        if not episode.explanation.reference:
            episode.explanation.add_reference(prompt.record, USUAL_REFERENCES)
    return scores


def true_rewards(reward: TrueReward, prompts: Sequence[Prompt], episodes: Sequence[Episode]) -> Tensor:
    """Return each episode's `validation.reward`, [episodes], and add that reward's reasons to the episodes."""
    scores = reward.score(records_of(prompts, episodes))
    for prompt, episode, reasons in zip(prompts, episodes, scores.reasons, strict=True):
        named = {f"true_reward/{name}".removesuffix("/reward"): reason for name, reason in reasons.items()}
        episode.explanation.reasons |= named
        episode.explanation.add_reference(prompt.record, reward.terms.columns)
    return scores.total


def _prefix_rewards(
    episode: Episode, of_models: Sequence[tuple[float, PrefixScores]], sampler: Sampler[Engine]
) -> list[float] | None:
    weighted = []
    for weight, prefixes in of_models:
        scores = prefixes.before_each(sampler.formatter.tokenizer, episode.target_ids)
        if scores is None:
            return None
        weighted.append([weight * score for score in scores])
    return [*map(sum, zip(*weighted, strict=True))] or None


def records_of(prompts: Sequence[Prompt], episodes: Sequence[Episode]) -> list[Record]:
    """Return each episode as the record that a reward scores."""
    return [episode.record(prompt.record) for prompt, episode in zip(prompts, episodes, strict=True)]


def _environment_result(episode: Episode, failure_score: float | None) -> RewardResult:
    assert episode.interaction is not None
    if not episode.spans:  # An agent has failed before its first call, so no token holds the score.
        return RewardResult(failure_score or 0.0, episode.failure)
    is_scored = episode.interaction.gives_rewards or episode.failure
    return RewardResult(sum(episode.rewards) if is_scored else math.nan, episode.failure)


def _last_token(span: Span, episode: Episode, sampler: Sampler[Engine]) -> int:
    """Return which of the policy's tokens completes the span."""
    messages = episode.completion
    if isinstance(messages, str):
        content = messages
        turn = 0
    else:
        index = span.message % len(messages)
        content = messages[index]["content"]
        turn = sum(message["role"] == "assistant" for message in messages[:index])
    start, end = episode.spans[turn]
    ids = episode.ids_of(turn)

    def text(tokens: int) -> str:
        return sampler.formatter.decode(sampler.written(ids[start : start + tokens]), after=ids[:start])

    whole = text(end - start)
    wanted = whole[: _place_in_turn(span.end, content, whole)]
    within_turn = bisect_left(range(1, end - start), True, key=lambda tokens: text(tokens).startswith(wanted))
    return sum(episode.turn_lengths[:turn]) + within_turn


def _place_in_turn(place: int, content: str, turn: str) -> int:
    """Map an offset in a message's content to the offset in the raw text of its turn.

    The content lacks the turn's leading space, reasoning and calls. If the prompt began the turn, it has that text too.
    """
    if content in (turn, turn.removeprefix(" ")) or (turn and content.endswith(turn)):
        return max(place + len(turn) - len(content), 0)
    if content and turn.rstrip().endswith(content):
        return place + len(turn.rstrip()) - len(content)
    # The content follows the reasoning, which may hold the same words, and calls may lie between its pieces.
    reasoning = parse_text(turn).reasoning
    start = turn.find(reasoning) + len(reasoning) if reasoning in turn else 0
    blocks = SequenceMatcher(None, content, turn[start:], autojunk=False).get_matching_blocks()
    return next((start + x.b + max(place - x.a, 0) for x in blocks if place <= x.a + x.size), len(turn))
