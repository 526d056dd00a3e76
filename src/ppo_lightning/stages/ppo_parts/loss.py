"""PPO's loss."""

from collections.abc import Mapping

from torch import Tensor

from ppo_lightning.config.stage_ppo import PPOConfig
from ppo_lightning.models.actor_critic import ActorCritic, TokenScores
from ppo_lightning.models.head import Head
from ppo_lightning.models.micro_batches import split_further
from ppo_lightning.rl.kl import k3
from ppo_lightning.rl.losses import POLICY_LOSSES, PolicyLossInputs, clipped_value_loss
from ppo_lightning.rollout.experience import Experience
from ppo_lightning.stages.updater import Loss
from ppo_lightning.teachers.local import LocalTeacher
from ppo_lightning.teachers.teacher import Teacher
from ppo_lightning.text.sequences import Tokens


def token_losses(
    now: TokenScores, old: Experience, config: PPOConfig, kl_coef: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return each token's weighted loss, and the quantities to log. All tensors are [tokens].

    `now` is what the policy and the critic give in this update, and `old` is what was known before the first update.
    """
    ppo = config.ppo
    log_ratio = now.logprobs - old["logprobs"]
    inputs = PolicyLossInputs(log_ratio, old["advantages"], old.lengths, ppo.clip, ppo.clip_high)
    policy_loss, is_clipped = POLICY_LOSSES[ppo.loss](inputs)
    logged = {"loss/policy": policy_loss, "policy/clip_fraction": is_clipped, "policy/step_kl": k3(log_ratio)}

    losses = policy_loss - ppo.entropy_coef * now.entropy
    if config.kl_term == "loss":  # Otherwise the KL penalty is in the rewards, and so in the advantages.
        losses = losses + kl_coef * k3(old["reference_logprobs"] - now.logprobs)
    losses = losses * old["importance"] * old["weights"]

    if config.has_critic:
        value_loss, is_clipped = clipped_value_loss(now.values, old["values"], old["returns"], ppo.value_clip)
        losses = losses + ppo.value_coef * value_loss * old["value_weights"]
        logged |= {"loss/value": value_loss, "critic/clip_fraction": is_clipped}
    return losses, logged


def teacher_loss(
    teacher: Teacher, states: Tensor | None, now: TokenScores, old: Experience, head: Head, config: PPOConfig
) -> tuple[Tensor, Tensor]:
    """Return the weighted loss that draws the policy towards its teacher, and each token's KL to it, [tokens]."""
    weights = config.teacher.coef * old["is_taught"] * old["weights"]
    if isinstance(teacher, LocalTeacher) and states is not None:
        # The exact KL does not depend on which token was sampled, so it needs no importance weight.
        loss, kl = teacher.loss(head, now.states, states, weights, config.sampling.temperature)
        return loss, kl * old["is_taught"]

    # The teacher's preference for a sampled token serves as its advantage. On average, the gradient is the same.
    ppo = config.ppo
    advantages = old["teacher_logprobs"] - old["logprobs"]
    inputs = PolicyLossInputs(now.logprobs - old["logprobs"], advantages, old.lengths, ppo.clip, ppo.clip_high)
    losses, _ = POLICY_LOSSES[ppo.loss](inputs)
    return (losses * old["importance"] * weights).sum(), -advantages * old["is_taught"]


def ppo_loss(
    models: ActorCritic, teacher: Teacher | None, minibatch: Experience, config: PPOConfig, kl_coef: float
) -> Loss:
    """Return a minibatch's loss. It also measures each token's log-probability and teacher KL, and sums the rest."""
    importance_cap = config.importance_cap(models.policy.backbone.is_float32)
    minibatch = minibatch.normalised().numbered().by_sequence()
    local = teacher if isinstance(teacher, LocalTeacher) else None

    def micro_batches(sequences: list[Tokens]) -> list[list[int]]:
        groups = models.micro_batches(sequences)
        return split_further(groups, sequences, local.micro_batches) if local else groups

    def measure(rows: list[int]) -> dict[str, Tensor]:
        old = minibatch.select(rows).to(models.policy.device)
        # The teacher goes first, since it may be the policy with its adapter switched off.
        teacher_states = local.states(old.sequences) if local else None
        now = models.score(old.sequences, config.sampling.temperature, entropy=config.ppo.entropy_coef > 0)
        old = old.with_missing_logprobs(now.logprobs.detach(), importance_cap)
        losses, logged = token_losses(now, old, config, kl_coef)
        loss = losses.sum()
        if teacher:
            towards_teacher, logged["loss/teacher"] = teacher_loss(
                teacher, teacher_states, now, old, models.policy.head, config
            )
            loss = loss + towards_teacher
        return {
            "loss": loss,
            "logprobs": now.logprobs,
            "places": old["places"],
            **{name: values if name == "loss/teacher" else values.float().sum() for name, values in logged.items()},
        }

    return Loss(minibatch.sequences, [len(row.ids) for row in minibatch.sequences], micro_batches, measure)


def measured_logprobs(measures: Mapping[str, Tensor]) -> Tensor:
    """Return the log-probabilities that `ppo_loss` has measured, in the order of the minibatch's tokens."""
    return measures["logprobs"][measures["places"].argsort()]
