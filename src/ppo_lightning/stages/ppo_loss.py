"""PPO's loss, put together from its terms as the config says."""

from torch import Tensor

from ppo_lightning.config.stages import PPOConfig
from ppo_lightning.data.buffer import Experience
from ppo_lightning.models.policy import TokenScores
from ppo_lightning.rl.kl import k3
from ppo_lightning.rl.losses import clipped_policy_loss, clipped_value_loss


def token_losses(
    now: TokenScores, experience: Experience, config: PPOConfig, kl_coef: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return each token's loss, and what is logged of it. All tensors are [tokens]."""
    ppo, log_ratio = config.ppo, now.logprobs - experience.logprobs
    policy_loss, clipped = clipped_policy_loss(log_ratio, experience.advantages, ppo.clip, ppo.clip_high)
    losses = policy_loss - ppo.entropy_coef * now.entropy
    measures = {"loss/policy": policy_loss, "policy/clip_fraction": clipped, "policy/step_kl": k3(log_ratio)}
    if config.kl_term == "loss":
        losses = losses + kl_coef * k3(experience.reference_logprobs - now.logprobs)
    if config.has_critic:
        value_loss, clipped = clipped_value_loss(now.values, experience.values, experience.returns, ppo.value_clip)
        losses = losses + ppo.value_coef * value_loss
        measures |= {"loss/value": value_loss, "critic/clip_fraction": clipped}
    return losses, measures
