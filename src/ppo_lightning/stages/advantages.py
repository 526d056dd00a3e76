"""Each kind of `ppo.advantage`: from the tokens' rewards to their advantages and returns, all [tokens]."""

from collections.abc import Callable

from torch import Tensor

from ppo_lightning.config.stages import PPOConfig
from ppo_lightning.rl.advantages import completion_sums, gae, group_relative, leave_one_out, whiten


def _gae(rewards: Tensor, values: Tensor, lengths: Tensor, config: PPOConfig) -> tuple[Tensor, Tensor]:
    advantages, returns = gae(rewards, values, lengths, config.ppo.gamma, config.ppo.lam)
    return whiten(advantages) if config.ppo.whiten_advantages else advantages, returns


def _grpo(rewards: Tensor, values: Tensor, lengths: Tensor, config: PPOConfig) -> tuple[Tensor, Tensor]:
    groups = completion_sums(rewards, lengths).view(-1, config.group_size)
    return group_relative(groups, config.ppo.divide_by_deviation).flatten().repeat_interleave(lengths), values


def _rloo(rewards: Tensor, values: Tensor, lengths: Tensor, config: PPOConfig) -> tuple[Tensor, Tensor]:
    groups = completion_sums(rewards, lengths).view(-1, config.group_size)
    return leave_one_out(groups).flatten().repeat_interleave(lengths), values


ADVANTAGES: dict[str, Callable[[Tensor, Tensor, Tensor, PPOConfig], tuple[Tensor, Tensor]]] = {
    "gae": _gae,
    "grpo": _grpo,
    "rloo": _rloo,
}
