"""Actor-critic PPO (Schulman et al., 2017), and its critic-free forms GRPO and RLOO."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ppo_lightning.data.examples import Prompt
from ppo_lightning.errors import changing_weights
from ppo_lightning.rollout.advantages import estimate_advantages, shape_rewards
from ppo_lightning.rollout.credit import true_rewards
from ppo_lightning.rollout.experience import Experience
from ppo_lightning.rollout.tokens import TokenFigures
from ppo_lightning.seeding import derive_seed
from ppo_lightning.stages.ppo_parts.loss import measured_logprobs, ppo_loss
from ppo_lightning.stages.ppo_parts.metrics import (
    UpdateLog,
    importance_metrics,
    means_over,
    step_metrics,
    step_samples,
    validation_figures,
)
from ppo_lightning.stages.ppo_parts.stage import PPOStage
from ppo_lightning.stages.ppo_parts.step_size import MeasuredRows
from ppo_lightning.stages.sft import language_model_loss
from ppo_lightning.stages.updater import Loss


class PPOModule(PPOStage):
    """Maximises a reward, with a penalty on the KL from the starting model. A step is a rollout and its updates."""

    def training_step(self, prompts: Sequence[Prompt]) -> dict[str, Any]:
        step = self.global_step + 1
        kl_coef = self.kl_controller.coef
        with self.stopwatch.whole_step():
            # Sample episodes and reward them, and then score each token under the policy, the critic and the reference.
            rollout = self.rollouts.next(step, prompts)
            with self.stopwatch("score"):
                rollout = self.score_tokens(rollout, without_logprobs=self.update_will_score())

            # An error in this block leaves the step half taken, so no checkpoint may be saved after one.
            with changing_weights():
                rewards = shape_rewards(rollout, self.reward_moments, self.config.ppo)
                experience = estimate_advantages(rollout, rewards, kl_coef, self.config)
                # With `ppo.staleness=1`, the next rollout is made while `learn` runs.
                experience, updates = self.rollouts.overlap(step, partial(self.learn, step, experience))
                rollout = replace(rollout, columns=experience.columns)
                self.kl_controller.update(rollout.kl.mean().item(), len(rollout.episodes))

        seconds = self.stopwatch.seconds["step"]
        metrics = step_metrics(rollout, rewards, experience, seconds, self.config, self.task.has_reward)
        result = self.finish_step(metrics | updates | {"policy/kl_coef": kl_coef}, step_samples(rollout, experience))
        return {**result, "experience": experience, "tokens": TokenFigures(rollout)}

    def learn(self, step: int, experience: Experience) -> tuple[Experience, dict[str, Any]]:
        """Take a step's updates, and scale the policy's change back if its KL is far above `ppo.kl.per_step`.

        Return the updates' metrics, and the experience, which has the policy's old log-probabilities by now.
        """
        of_policy = self.trainer.optimizers[0].param_groups[0]
        measured = MeasuredRows(experience, self.score_tokens.logprobs, self.policy.backbone.is_float32)
        with self.stopwatch("update"):
            start = self.step_size.begin(of_policy, measured)
            experience, updates = self._update(step, experience)
            size = self.step_size.limit(of_policy, start, measured, experience)
        return experience, updates | size

    def _update(self, step: int, experience: Experience) -> tuple[Experience, dict[str, Any]]:
        """Update on each minibatch of each epoch. Stop early once the approximate KL exceeds `ppo.kl.stop`."""
        config = self.config
        trains_policy = step > config.critic.warmup_steps
        seed = derive_seed(config.seed, "epochs", step)
        log = UpdateLog()
        if step == 1 and self.critic:
            with self.placement.parallel.unsharded():
                self.critic.calibrate(experience.sequences)

        for minibatch in experience.minibatches(config.minibatch_size, config.ppo.epochs, seed):
            loss = ppo_loss(self.actor_critic, self.teacher, minibatch, config, self.kl_controller.coef)
            mix_losses = self._mix_losses(step, log.updates) if trains_policy else []
            measures, *mix_measures = self.updater.backward(loss, *mix_losses)
            log.add_pass(measures, minibatch)
            if config.updates_per_step == 1:
                experience = experience.with_missing_logprobs(measured_logprobs(measures), self.importance_cap)

            step_kl = measures["policy/step_kl"].sum() / (sum(minibatch.lengths) or 1)
            if log.updates and config.ppo.kl.stop is not None and step_kl > config.ppo.kl.stop:
                self.zero_grad()
                break
            if not trains_policy:
                self.policy.zero_grad()
            update = self.updater.apply(is_empty=minibatch.is_empty and not mix_losses)
            for mix in mix_measures:
                update["loss/mix"] = mix["loss"].sum().item() / config.mix.coef
            log.add_update(update)
        return log.with_teacher_kl(experience), log.metrics() | importance_metrics(experience, self.importance_cap)

    def _mix_losses(self, step: int, update: int) -> list[Loss]:
        """Return InstructGPT's pretraining loss (PPO-ptx), which limits forgetting, if `mix.train` is set."""
        mix = self.config.mix
        if not mix.train:
            return []
        rows = self.data.mix_batch(mix.batch_size, (step - 1) * self.config.updates_per_step + update)
        return [language_model_loss(self.policy, rows, mix.coef)]

    def validation_step(self, prompts: Sequence[Prompt]) -> dict[str, Any]:
        rollout = self.score_tokens(self.rollouts.for_validation(self.global_step, prompts))
        extra = {"teacher_kl": self.score_tokens.teacher_kl(rollout)} if self.teacher else {}
        if self.task.true_reward:
            with torch.autocast(self.placement.compute.device.type, enabled=False):
                extra["true_reward"] = true_rewards(self.task.true_reward, prompts, rollout.episodes)
        tokens = TokenFigures(rollout)
        return {"figures": validation_figures(rollout, extra), "samples": rollout.samples(**extra), "tokens": tokens}

    def summarise_validation(self, outputs: list[Any]) -> tuple[Mapping[str, Any], list[dict[str, Any]]]:
        if self.task.true_reward:
            self.task.true_reward.require_a_score()
        metrics = means_over([batch["figures"] for batch in outputs])
        if self.data.mix and self.data.mix.val:
            with self.placement.compute.autocast():
                logprobs = self.ranks.map_tensors(self.policy.logprobs, self.data.mix.val)
            metrics["val/mix_perplexity"] = logprobs.mean().neg().exp()
        return metrics, [sample for batch in outputs for sample in batch["samples"]]
