"""Actor-critic PPO, and its critic-free forms GRPO and RLOO."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ppo_lightning.config.ppo import SeparateCritic
from ppo_lightning.config.stages import PPOConfig
from ppo_lightning.data.buffer import Experience
from ppo_lightning.data.datamodule import VALIDATION_BATCH
from ppo_lightning.data.examples import Prompt
from ppo_lightning.data.formatter import Formatter
from ppo_lightning.errors import UserError
from ppo_lightning.generation.sampler import Sampler
from ppo_lightning.models.critic import ValueHead, load_critic
from ppo_lightning.models.export import export_policy
from ppo_lightning.models.loading import Placement
from ppo_lightning.models.policy import Policy, load_policy, load_ppo_policy
from ppo_lightning.models.weights import fingerprint_of
from ppo_lightning.pretrained import locate
from ppo_lightning.rewards.protocol import Reward
from ppo_lightning.rewards.terms import RewardTerms
from ppo_lightning.rl.advantages import token_rewards
from ppo_lightning.rl.kl import KLController
from ppo_lightning.rl.moments import RunningMoments
from ppo_lightning.rollout.collector import Collector, Rollout
from ppo_lightning.seeding import derive_seed
from ppo_lightning.sequences import Tokens
from ppo_lightning.stages.advantages import ADVANTAGES
from ppo_lightning.stages.base import Stage
from ppo_lightning.stages.placement import placement_under
from ppo_lightning.stages.ppo_loss import token_losses
from ppo_lightning.stages.ppo_metrics import (
    Means,
    completion_metrics,
    critic_metrics,
    rollout_metrics,
    validation_metrics,
)
from ppo_lightning.stopwatch import Stopwatch


class PPOModule(Stage[PPOConfig]):
    """Raises a reward, at a price for each nat of KL from the starting model. A step is a rollout and its updates.

    `reward`, if given, takes the place of `config.reward`. A loaded `model` and its `tokenizer` take that of
    `config.model.name`, and a copy of it is trained.
    """

    config_class = PPOConfig
    goal = ("val/reward", 1)

    def __init__(
        self,
        config: PPOConfig,
        reward: Reward | None = None,
        *,
        model: PreTrainedModel | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> None:
        super().__init__(config)
        self.use_loaded(model, tokenizer)
        self._own_reward = None if reward is None else RewardTerms.of(reward)
        self.kl_controller = KLController(config.ppo.kl.coef, config.ppo.kl.target, config.ppo.kl.horizon)
        self.reward_moments = RunningMoments()
        self._critic_fingerprint: str | None = None

    def training_step(self, prompts: Sequence[Prompt]) -> dict[str, Any]:
        self.means, stopwatch, kl_coef = Means(), Stopwatch(self.placement.device), self.kl_controller.coef
        with stopwatch("step"):
            rollout = self.collect([prompt for prompt in prompts for _ in range(self.config.group_size)], stopwatch)
            self.is_mid_update = True
            experience = self.to_experience(rollout)
            self.data.buffer.fill(experience)
            with stopwatch("update"):
                updates = self.learn()
            self.kl_controller.update(rollout.kl.mean().item(), len(rollout.completions))
        self.samples = rollout.samples()
        return self.finish_step(self._metrics(rollout, experience, stopwatch) | updates | {"policy/kl_coef": kl_coef})

    def collect(self, prompts: Sequence[Prompt], stopwatch: Stopwatch) -> Rollout:
        self.collector.reward.tell_progress(self.global_step, self.trainer.max_steps)
        rollout = self.collector.collect(prompts, self._seeds(range(len(prompts)), self.step), stopwatch)
        if self.step == 1 and self.config.has_critic:
            self.is_mid_update = True
            with self.placement.unsharded():
                self.policy.calibrate_value_head(rollout.sequences)
        return rollout

    def to_experience(self, rollout: Rollout) -> Experience:
        """Turn each completion's reward into its tokens' advantages and returns."""
        ppo, rewards = self.config.ppo, rollout.rewards.standardised.to(self.placement.device)
        if ppo.scale_reward:
            self.reward_moments.update(rewards)
            rewards = self.reward_moments(rewards)
        if ppo.reward_clip is not None:
            rewards = rewards.clamp(-ppo.reward_clip, ppo.reward_clip)
        rewards = rewards - ppo.cut_penalty * rollout.is_truncated.to(rewards)
        self.means.add({"reward/shaped": rewards})
        kl_coef = self.kl_controller.coef if self.config.kl_term == "reward" else 0
        rewards = token_rewards(rewards, rollout.logprobs - rollout.reference_logprobs, rollout.lengths, kl_coef)
        advantages, returns = ADVANTAGES[ppo.advantage](rewards, rollout.values, rollout.lengths, self.config)
        known = rollout.logprobs, rollout.sampler_logprobs, rollout.reference_logprobs, rollout.values
        return Experience(rollout.sequences, *known, advantages, returns)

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
            elif self.config.mix.train:
                self.accumulate_mix(self.data.mix_batch(self.step, updates))
            self.means.add(self.updater.apply())
            updates += 1
        return {"optim/updates": updates, "policy/first_log_ratio": first_log_ratio}

    def accumulate_gradients(self, minibatch: Experience) -> tuple[float, float]:
        """Return the mean KL a token from the rollout's policy, and the largest gap to the sampler."""
        config, weights = self.config, minibatch.weights(self.config.ppo.average_by)

        def measure(rows: list[int]) -> dict[str, Tensor]:
            experience = minibatch.select(rows)
            now = self.policy(experience.sequences, config.sampling.temperature, entropy=config.ppo.entropy_coef > 0)
            losses, logged = token_losses(now, experience, config, self.kl_controller.coef)
            return {
                "loss": (losses * weights[minibatch.tokens_of(rows)]).sum(),
                "gap": (now.logprobs - experience.sampler_logprobs).abs().max(),
                **{name: values.float().sum() for name, values in logged.items()},
            }

        measures = self.updater.accumulate(minibatch.sequences, self.policy.micro_batches, measure)
        means = {name: sums.sum() / len(weights) for name, sums in measures.items() if name not in ("loss", "gap")}
        self.means.add(means, weight=len(weights))
        return means["policy/step_kl"].item(), measures["gap"].max().item()

    def accumulate_mix(self, batch: Sequence[Tokens]) -> None:
        """Add the gradient of a language-modelling loss on other text, as InstructGPT does against forgetting."""
        coef, tokens = self.config.mix.coef, sum(row.targets for row in batch)

        def measure(rows: list[int]) -> dict[str, Tensor]:
            return {"loss": -coef * self.policy([batch[row] for row in rows], valued=False).logprobs.sum() / tokens}

        losses = self.updater.accumulate(batch, self.policy.micro_batches, measure)["loss"]
        self.means.add({"loss/mix": losses.sum() / coef})

    def on_validation_start(self) -> None:
        super().on_validation_start()
        self.means = Means()

    def validation_step(self, prompts: Sequence[Prompt], batch_idx: int) -> None:
        # Every validation has the same noise, so what changes from one to the next is the policy.
        rows = range(batch_idx * VALIDATION_BATCH, batch_idx * VALIDATION_BATCH + len(prompts))
        rollout = self.collector.collect(prompts, self._seeds(rows, "validation"), Stopwatch(self.placement.device))
        self.means.add(validation_metrics(rollout))
        self.samples += rollout.samples()

    def on_validation_epoch_end(self) -> None:
        if self.config.mix.train and (rows := self.data.mix.val):
            logprobs = self.ranks.map_tensors(lambda own: self.policy(own, valued=False).logprobs, rows)
            self.means.add({"val/mix_perplexity": logprobs.mean().neg().exp()})
        self.validation_metrics = self.report(self.means.metrics)

    def configure_model(self) -> None:
        if self.is_built:
            return
        # The reward comes first: it is the likelier to be mistyped, and the quicker to load.
        config, placement = self.config, placement_under(self.trainer, self.config, self.source)
        reward = self._own_reward or RewardTerms.build(config.reward, placement)
        reward.ranks, reward.on_error = placement.ranks, config.reward_errors
        reward.check(prompt.record for prompt in (*self.data.split.train, *self.data.split.val))
        self.load(placement, self.data.formatter)
        sampler = Sampler(self.policy, self.formatter, config.sampling, config.hardware.max_rows)
        self.collector = Collector(sampler, reward, config.minibatch_size, self.ranks)

    def build(self, placement: Placement, formatter: Formatter) -> None:
        if placement.for_export:
            self.policy = load_policy(self.source, placement, self.config.adapter)
            return
        self.policy = load_ppo_policy(self.source, placement, self.config.adapter, self._add_critic)
        if placement.shards:
            placement.shards.will_sample_from(self.policy.model)
        self.reward_moments.to(placement.device)
        if self.config.hardware.activation_checkpointing:
            self.policy.checkpoint_activations()

    def _add_critic(self, policy: Policy) -> None:
        config, source, room = self.config, self.source, self.formatter.format.max_length
        if isinstance(config.critic, SeparateCritic):
            start = locate(config.critic.name, "critic.name", source.trusted) if config.critic.name else source
            longest = room and room + config.sampling.max_new_tokens
            policy.critic, policy.value_head = load_critic(start, source, config.adapter, self.placement, longest)
            self._critic_fingerprint = fingerprint_of(start)
        elif config.has_critic:
            policy.value_head = ValueHead(policy.width).to(self.placement.device)

    def parameter_groups(self) -> list[dict[str, Any]]:
        config, head, backbone = self.config, self.policy.value_head, self.policy.critic
        policy = self.group(self.policy.model, config.learning_rate(self.policy.width))
        if head is None:
            return [policy]
        if not isinstance(critic := config.critic, SeparateCritic):
            return [policy, self.group(head, critic.lr)]
        assert backbone is not None
        rate = config.default_rate(backbone.adapter, backbone.width) if critic.lr is None else critic.lr
        return [policy, self.group(head, critic.head_lr), self.group(backbone, rate)]

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, since dropout would move the probability ratio without any update."""
        return super().train(False)

    def write_model(self, folder: Path, merged: bool | None) -> None:
        export_policy(self.policy, self.formatter, folder, merged)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["kl_coef"] = self.kl_controller.coef
        checkpoint["critic_fingerprint"] = self._critic_fingerprint

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if checkpoint["critic_fingerprint"] != self._critic_fingerprint and not self.config.allow_changes:
            raise UserError(
                "critic.name has other weights than the checkpoint. Restore them, or set allow_changes=true."
            )
        if (
            self.kl_controller.target is not None
            and checkpoint["config"]["ppo"]["kl"]["coef"] == self.config.ppo.kl.coef
        ):
            self.kl_controller.coef = checkpoint["kl_coef"]

    def _metrics(self, rollout: Rollout, experience: Experience, stopwatch: Stopwatch) -> dict[str, Any]:
        self.means.add(completion_metrics(rollout))
        metrics = self.means.metrics | rollout_metrics(rollout, stopwatch.seconds["step"]) | stopwatch.metrics()
        return metrics | (critic_metrics(experience) if self.config.has_critic else {})

    def _seeds(self, rows: range, occasion: int | str) -> list[int]:
        return [derive_seed(self.config.seed, "sample", occasion, row) for row in rows]
