"""From a scored rollout to experience: shaping its rewards, and each kind of `ppo.advantage`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ppo_lightning.config.ppo import PPOSettings
from ppo_lightning.config.stage_ppo import PPOConfig
from ppo_lightning.hardware.transfers import upload
from ppo_lightning.rl.advantages import (
    completion_sums,
    explained_by,
    gae,
    group_relative,
    leave_one_out,
    turn_discounts,
    whiten,
    with_kl_penalty,
    with_totals,
    without_rounding,
)
from ppo_lightning.rl.losses import token_weights
from ppo_lightning.rl.moments import RunningMoments
from ppo_lightning.rollout.experience import Experience
from ppo_lightning.rollout.rollout import Columns, Rollout


class Rewards(NamedTuple):
    tokens: Tensor
    """[tokens]"""
    totals: Tensor
    """Each episode's total, or NaN, [episodes]. It is kept apart, as summing `tokens` could break ties by rounding."""


def shape_rewards(rollout: Rollout, moments: RunningMoments, ppo: PPOSettings) -> Rewards:
    """Scale, clip and penalise each episode's total. With `ppo.scale_reward`, this updates the running `moments`."""
    totals = rollout.scores.standardised
    is_judged = rollout.scores.is_judged
    scales = torch.ones_like(totals)
    if ppo.scale_reward and is_judged.any():
        moments.update(upload(totals[is_judged], moments.mean.device))
        totals = moments(upload(totals, moments.mean.device)).cpu()
        scales = scales / moments.divisor.cpu()
    if ppo.reward_clip is not None:
        scales *= ppo.reward_clip / totals.nan_to_num().abs().clamp(min=ppo.reward_clip)
        totals = totals.clamp(-ppo.reward_clip, ppo.reward_clip)
    totals = totals - ppo.cut_penalty * rollout.is_truncated
    per_token = rollout.joined(lambda episode: episode.rewards)
    return Rewards(with_totals(per_token, rollout.lengths, scales, totals.nan_to_num()), totals)


def estimate_advantages(rollout: Rollout, rewards: Rewards, kl_coef: float, config: PPOConfig) -> Experience:
    """Add the columns `advantages` and `weights` and, with a critic, `returns` and `value_weights`."""
    columns = rollout.columns
    coef = kl_coef if config.kl_term == "reward" else 0
    logprobs = columns.get("logprobs", columns["sampler_logprobs"])  # A step's only update has yet to score them.
    log_ratio = without_rounding(logprobs - columns["reference_logprobs"])
    penalised = Rewards(
        with_kl_penalty(rewards.tokens, log_ratio, coef),
        with_kl_penalty(rewards.totals, completion_sums(log_ratio, rollout.lengths), coef),
    )
    estimates = ESTIMATORS[config.ppo.advantage](penalised, rollout, config)
    return Experience(rollout.sequences, {**columns, **estimates, **_loss_weights(rollout, config)})


def _loss_weights(rollout: Rollout, config: PPOConfig) -> Columns:
    """Return each token's weight in the policy's loss, and in the critic's.

    An unscored completion has weight 0 in both, unless a teacher has something to say of it. One that
    `ppo.mask_truncated` leaves out still trains the critic.
    """
    episodes = torch.arange(len(rollout.episodes)).repeat_interleave(rollout.lengths)
    units_by_name = {
        "token": torch.arange(len(episodes)),
        "sequence": episodes,
        "prompt": episodes // config.group_size,
    }
    units = units_by_name[config.ppo.average_by]
    is_judged = rollout.is_token_judged
    is_masked = rollout.is_truncated[episodes] & config.ppo.mask_truncated
    weights = {"weights": token_weights(units, (is_judged | config.teacher.is_set) & ~is_masked)}
    if config.has_critic:
        weights["value_weights"] = token_weights(units, is_judged)
    return weights


def _gae(rewards: Rewards, rollout: Rollout, config: PPOConfig) -> Columns:
    ppo = config.ppo
    values = rollout.columns["values"]
    discounts = turn_discounts(rollout.turn_lengths, ppo.turn_gamma)
    is_judged = rollout.is_token_judged

    def estimate(values: Tensor, lam: float) -> tuple[Tensor, Tensor]:
        """Credit flows back through an episode's turns in their order, from one sequence into another."""
        lengths = rollout.lengths[rollout.lengths > 0]
        in_order = rollout.by_turn(rewards.tokens), rollout.by_turn(values)
        advantages, returns = gae(*in_order, lengths, ppo.gamma, lam, discounts)
        return rollout.by_sequence(advantages), rollout.by_sequence(returns)

    # The reward of the text so far is added to the critic's value, and the critic learns only what remains.
    from_prefixes = torch.zeros_like(values)
    if any(episode.prefix_rewards for episode in rollout.episodes):
        prefixes = rollout.joined(lambda episode: episode.prefix_rewards or [torch.nan] * len(episode.rewards))
        errors, _ = estimate(values, lam=1.0)
        from_prefixes = explained_by(prefixes.where(is_judged, torch.nan), errors, rollout.lengths)
    advantages, returns = estimate(values + from_prefixes, ppo.lam)
    if ppo.critic_lam is not None:
        _, returns = estimate(values + from_prefixes, ppo.critic_lam)
    judged = whiten(advantages[is_judged]) if ppo.whiten_advantages else advantages[is_judged]
    return {
        "advantages": torch.zeros_like(advantages).masked_scatter(is_judged, judged),
        "returns": (returns - from_prefixes).where(is_judged, values),
        "prefix_values": from_prefixes,
    }


def _grpo(rewards: Rewards, rollout: Rollout, config: PPOConfig) -> Columns:
    advantages = group_relative(rewards.totals.view(-1, config.group_size), config.ppo.divide_by_deviation)
    return {"advantages": advantages.flatten().repeat_interleave(rollout.lengths)}


def _rloo(rewards: Rewards, rollout: Rollout, config: PPOConfig) -> Columns:
    advantages = leave_one_out(rewards.totals.view(-1, config.group_size))
    return {"advantages": advantages.flatten().repeat_interleave(rollout.lengths)}


ESTIMATORS: dict[str, Callable[[Rewards, Rollout, PPOConfig], Columns]] = {"gae": _gae, "grpo": _grpo, "rloo": _rloo}
