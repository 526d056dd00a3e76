"""Each kind of `ppo.advantage`: from the tokens' rewards to their advantages and returns, all [tokens]."""

from collections.abc import Callable

from torch import Tensor

from ppo_lightning.config.stage_ppo import PPOConfig
from ppo_lightning.rl.advantages import completion_sums, gae, group_relative, leave_one_out, turn_discounts, whiten
from ppo_lightning.rollout.collector import Rollout


def _gae(rewards: Tensor, rollout: Rollout, config: PPOConfig) -> tuple[Tensor, Tensor]:
    ppo, discounts = config.ppo, turn_discounts(rollout.turn_lengths, config.ppo.turn_gamma)
    advantages, returns = gae(rewards, rollout.values, rollout.lengths, ppo.gamma, ppo.lam, discounts)
    if ppo.critic_lam is not None:
        _, returns = gae(rewards, rollout.values, rollout.lengths, ppo.gamma, ppo.critic_lam, discounts)
    return whiten(advantages) if ppo.whiten_advantages else advantages, returns


def _grpo(rewards: Tensor, rollout: Rollout, config: PPOConfig) -> tuple[Tensor, Tensor]:
    groups = completion_sums(rewards, rollout.lengths).view(-1, config.group_size)
    return group_relative(groups, config.ppo.divide_by_deviation).flatten().repeat_interleave(
        rollout.lengths
    ), rollout.values


def _rloo(rewards: Tensor, rollout: Rollout, config: PPOConfig) -> tuple[Tensor, Tensor]:
    groups = completion_sums(rewards, rollout.lengths).view(-1, config.group_size)
    return leave_one_out(groups).flatten().repeat_interleave(rollout.lengths), rollout.values


ADVANTAGES: dict[str, Callable[[Tensor, Rollout, PPOConfig], tuple[Tensor, Tensor]]] = {
    "gae": _gae,
    "grpo": _grpo,
    "rloo": _rloo,
}
