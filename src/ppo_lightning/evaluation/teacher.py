"""Measuring the KL from an evaluated model to a teacher."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ppo_lightning.config.commands import EvaluateConfig
from ppo_lightning.data.examples import Prompt
from ppo_lightning.errors import UserError
from ppo_lightning.evaluation.models import EvaluatedModel
from ppo_lightning.hardware.placement import Placement
from ppo_lightning.models.policy import Policy
from ppo_lightning.rl.advantages import completion_sums
from ppo_lightning.rollout.episode import Episode
from ppo_lightning.rollout.transcripts import Transcriber
from ppo_lightning.teachers.finding import find_teacher


class TeacherKL:
    def __init__(self, config: EvaluateConfig, start: EvaluatedModel, placement: Placement, has_tools: bool) -> None:
        """`start` is the model that teaches if only `teacher.context` is set. It has the evaluated model's tokens."""
        try:
            source = find_teacher(config.teacher, start.source, start.formatter, config.data, has_tools)
            self.transcriber = Transcriber.for_teacher(start.formatter, source)
            self.transcriber.check(start.prompts, new_tokens=1)
        except UserError as error:
            raise UserError(f"{error}\nTo evaluate without a teacher, add teacher.name=null.") from None
        self.teacher = source.load(placement)
        self.temperature = config.sampling.temperature or 1.0

    def __call__(self, policy: Policy, prompts: Sequence[Prompt], episodes: Sequence[Episode]) -> Tensor:
        """Return the KL in nats, [episodes]."""
        sequences = [
            sequence._replace(transcripts={"teacher": transcript})
            for prompt, episode in zip(prompts, episodes, strict=True)
            for sequence, transcript in zip(episode.sequences, self.transcriber(prompt.record, episode), strict=True)
        ]
        kl = self.teacher.kl(policy, sequences, self.temperature).cpu()
        return completion_sums(kl, torch.tensor([len(episode.target_ids) for episode in episodes]))
