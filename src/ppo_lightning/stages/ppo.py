"""Actor-critic PPO."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from ppo_lightning.config.stages import PPOConfig, SeparateCritic
from ppo_lightning.data.buffer import Experience
from ppo_lightning.data.datamodule import VALIDATION_BATCH
from ppo_lightning.data.examples import Prompt
from ppo_lightning.data.formatter import Formatter
from ppo_lightning.models.critic import load_critic
from ppo_lightning.models.export import export_policy
from ppo_lightning.models.loading import Placement
from ppo_lightning.models.policy import load_policy
from ppo_lightning.pretrained import locate, locate_model
from ppo_lightning.rewards.protocol import Reward
from ppo_lightning.rewards.terms import RewardTerms
from ppo_lightning.rl.advantages import gae, token_rewards, whiten
from ppo_lightning.rl.kl import KLController, k3
from ppo_lightning.rl.losses import clipped_policy_loss, clipped_value_loss
from ppo_lightning.rl.moments import RunningMoments
from ppo_lightning.rollout.collector import Collector, Rollout
from ppo_lightning.rollout.sampler import Sampler
from ppo_lightning.rollout.stopwatch import Stopwatch
from ppo_lightning.seeding import derive_seed
from ppo_lightning.stages.base import Stage
from ppo_lightning.stages.ppo_metrics import Means, completion_metrics, rollout_metrics, validation_metrics

log = logging.getLogger(__name__)


class PPOModule(Stage[PPOConfig]):
    """Raises a reward, at a price for each nat of KL from the starting model. A step is a rollout and its updates.

    `reward`, if given, takes the place of `config.reward`.
    """

    goal = ("val/reward", 1)

    def __init__(self, config: PPOConfig, reward: Reward | None = None) -> None:
        super().__init__(config)
        self._own_reward = None if reward is None else RewardTerms.of(reward)
        self.kl_controller = KLController(config.ppo.kl.coef, config.ppo.kl.target, config.ppo.kl.horizon)
        self.reward_moments = RunningMoments()
        for note in config.idle_settings():
            log.warning("%s", note)

    def training_step(self, prompts: Sequence[Prompt]) -> dict[str, Any]:
        self.means, stopwatch, kl_coef = Means(), Stopwatch(self.device), self.kl_controller.coef
        with stopwatch("step"):
            rollout = self.collector.collect(prompts, self._seeds(range(len(prompts)), self.step), stopwatch)
            self.is_mid_update = True
            if self.step == 1:
                self.policy.calibrate_value_head(rollout.sequences)
            experience = self.evaluate(rollout)
            self.data.buffer.fill(experience)
            with stopwatch("update"):
                updates = self.learn()
            self.kl_controller.update(rollout.kl.mean().item(), len(prompts))
        self.means.add(completion_metrics(rollout))
        self.samples = rollout.samples()
        totals = rollout_metrics(rollout, experience, stopwatch.seconds["step"]) | stopwatch.metrics()
        return self.finish_step(self.means.metrics | totals | updates | {"policy/kl_coef": kl_coef})

    def evaluate(self, rollout: Rollout) -> Experience:
        """Turn each completion's reward into its tokens' advantages and returns."""
        ppo, rewards, lengths = self.config.ppo, rollout.rewards.standardised.to(self.device), rollout.lengths
        if ppo.scale_reward:
            self.reward_moments.update(rewards)
            rewards = self.reward_moments(rewards)
        if ppo.reward_clip is not None:
            rewards = rewards.clamp(-ppo.reward_clip, ppo.reward_clip)
        rewards = rewards - ppo.cut_penalty * rollout.is_cut.to(rewards)
        self.means.add({"reward/shaped": rewards})
        log_ratio = rollout.logprobs - rollout.reference_logprobs
        rewards = token_rewards(rewards, log_ratio, lengths, self.kl_controller.coef)
        advantages, returns = gae(rewards, rollout.values, lengths, ppo.gamma, ppo.lam)
        if ppo.whiten_advantages:
            advantages = whiten(advantages)
        return Experience(
            rollout.sequences, rollout.logprobs, rollout.sampler_logprobs, rollout.values, advantages, returns
        )

    def learn(self) -> dict[str, Any]:
        """Update on each minibatch of each epoch, or until the policy has moved by `ppo.kl.stop`."""
        ppo, updates, first_log_ratio = self.config.ppo, 0, 0.0
        for minibatch in self.data.buffer.minibatches(ppo.epochs, derive_seed(self.config.seed, "epochs", self.step)):
            moved, gap = self.accumulate_gradients(minibatch)
            if updates == 0:
                first_log_ratio = gap
            elif ppo.kl.stop is not None and moved > ppo.kl.stop:
                self.zero_grad()
                break
            if self.step <= self.config.critic.warmup_steps:
                self.policy.model.zero_grad()
            self.means.add({"optim/grad_norm": self.apply_gradients()})
            updates += 1
        return {"optim/updates": updates, "policy/first_log_ratio": first_log_ratio}

    def accumulate_gradients(self, minibatch: Experience) -> tuple[float, float]:
        """Return the mean KL a token from the rollout's policy, and the largest gap to the sampler."""
        tokens, moved, gap = len(minibatch.logprobs), 0.0, 0.0
        for rows in self.policy.micro_batches(minibatch.sequences):
            experience = minibatch.select(rows)
            losses, logprobs = self.losses(experience)
            self.manual_backward(losses.sum() / tokens)
            moved += k3(logprobs - experience.logprobs).sum().item() / tokens
            gap = max(gap, (logprobs - experience.sampler_logprobs).abs().max().item())
        return moved, gap

    def losses(self, experience: Experience) -> tuple[Tensor, Tensor]:
        """Return each token's loss and present log-probability."""
        ppo = self.config.ppo
        now = self.policy(experience.sequences, self.config.sampling.temperature, entropy=ppo.entropy_coef > 0)
        log_ratio = now.logprobs - experience.logprobs
        policy_loss, policy_clipped = clipped_policy_loss(log_ratio, experience.advantages, ppo.clip)
        value_loss, value_clipped = clipped_value_loss(
            now.values, experience.values, experience.returns, ppo.value_clip
        )
        self.means.add({"loss/policy": policy_loss, "loss/value": value_loss, "policy/step_kl": k3(log_ratio)})
        self.means.add({"policy/clip_fraction": policy_clipped, "critic/clip_fraction": value_clipped})
        return policy_loss + ppo.value_coef * value_loss - ppo.entropy_coef * now.entropy, now.logprobs.detach()

    def on_validation_start(self) -> None:
        super().on_validation_start()
        self.means = Means()

    def validation_step(self, prompts: Sequence[Prompt], batch_idx: int) -> None:
        # Every validation has the same noise, so what changes from one to the next is the policy.
        rows = range(batch_idx * VALIDATION_BATCH, batch_idx * VALIDATION_BATCH + len(prompts))
        rollout = self.collector.collect(prompts, self._seeds(rows, "validation"), Stopwatch(self.device))
        self.means.add(validation_metrics(rollout))
        self.samples += rollout.samples()

    def on_validation_epoch_end(self) -> None:
        self.validation_metrics = self.report(self.means.metrics)

    def configure_model(self) -> None:
        if self.is_built:
            return
        # The reward comes first: it is the likelier to be mistyped, and the quicker to load.
        placement = self.choose_placement()
        reward = self._own_reward or RewardTerms.build(self.config.reward, placement)
        reward.check(prompt.record for prompt in (*self.data.split.train, *self.data.split.val))
        super().configure_model()
        sampler = Sampler(self.policy, self.formatter, self.config.sampling, self.config.hardware.max_rows)
        self.collector = Collector(sampler, reward, self.config.minibatch_size)

    def build(self, placement: Placement, formatter: Formatter) -> None:
        config, source = self.config, locate_model(self.config.model)
        self.policy = load_policy(source, placement, config.adapter, for_ppo=True)
        if isinstance(config.critic, SeparateCritic):
            start = locate(config.critic.name, "critic.name", source.trusted) if config.critic.name else source
            longest = formatter.format.max_length and formatter.format.max_length + config.sampling.max_new_tokens
            self.policy.critic, self.policy.value_head = load_critic(start, source, config.adapter, placement, longest)
        if self.config.hardware.activation_checkpointing:
            self.policy.checkpoint_activations()

    def parameter_groups(self) -> list[dict[str, Any]]:
        config, head, backbone = self.config, self.policy.value_head, self.policy.critic
        policy = self.group(self.policy.model, config.learning_rate(self.policy.width))
        assert head is not None
        if not isinstance(critic := config.critic, SeparateCritic):
            return [policy, self.group(head, critic.lr)]
        assert backbone is not None
        rate = config.default_rate(backbone.adapter, backbone.width) if critic.lr is None else critic.lr
        return [policy, self.group(head, critic.head_lr), self.group(backbone, rate)]

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, since dropout would move the probability ratio without any update."""
        return super().train(False)

    def export(self, folder: str | Path, merged: bool | None = None) -> None:
        export_policy(self.policy, self.formatter, Path(folder), merged)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["kl_coef"] = self.kl_controller.coef

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if (
            self.kl_controller.target is not None
            and checkpoint["config"]["ppo"]["kl"]["coef"] == self.config.ppo.kl.coef
        ):
            self.kl_controller.coef = checkpoint["kl_coef"]

    def _seeds(self, rows: range, occasion: int | str) -> list[int]:
        return [derive_seed(self.config.seed, "sample", occasion, row) for row in rows]
