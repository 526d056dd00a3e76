"""`reward=model` and `reward=sentiment`: a sequence classifier as the reward."""

import logging
from typing import Any

import torch

from ppo_lightning.config.groups import DataSettings
from ppo_lightning.config.rewards import ModelReward, SentimentReward
from ppo_lightning.data.conversations import Text
from ppo_lightning.data.formatter import Formatter, TextFormat
from ppo_lightning.data.layouts import Record
from ppo_lightning.data.rows import MISSING, Row, lookup
from ppo_lightning.data.templates import PromptTemplate
from ppo_lightning.errors import UserError
from ppo_lightning.models.loading import Placement
from ppo_lightning.models.scorer import RewardCard, load_scorer
from ppo_lightning.pretrained import locate

log = logging.getLogger(__name__)


class ClassifierReward:
    """Scores prompt and completion together, as text, with the model's own tokenizer and format."""

    def __init__(self, settings: ModelReward | SentimentReward, placement: Placement) -> None:
        source = locate(str(settings.name), "reward.name")
        card = RewardCard.read(source)
        self.scorer = load_scorer(source, card, placement)
        self.mean, self.std = (card.mean, card.std) if card else (0.0, 1.0)
        if card:
            self.formatter = Formatter(source.tokenizer(), TextFormat(**card.text_format))
        else:
            self.formatter = Formatter.choose(source.tokenizer(), DataSettings(), source.context(), generates=False)
        self.template = PromptTemplate(text) if (text := self.formatter.format.template) else None
        config = self.scorer.model.config
        self.label = _label_index({0: "score"} if card else config.id2label, settings)
        self.labels_exclude = getattr(config, "problem_type", None) != "multi_label_classification"

    @torch.no_grad()
    def __call__(self, prompts: list[Text], completions: list[Text], **columns: list[Any]) -> list[float]:
        rows = [Row({name: values[i] for name, values in columns.items()}, "reward.name") for i in range(len(prompts))]
        records = [
            Record(row, self._prompt(row, prompt), text if isinstance(text, str) else text[-1]["content"])
            for row, prompt, text in zip(rows, prompts, completions, strict=True)
        ]
        outputs = self.scorer([self.formatter.scored_ids(record)[0] or [0] for record in records])
        if self.label is None:
            return outputs[:, 0].tolist()
        return (outputs.softmax(1) if self.labels_exclude else outputs.sigmoid())[:, self.label].tolist()

    def _prompt(self, row: Row, prompt: Text) -> Text:
        """Build the prompt as the reward model's training did, if that used a template."""
        if self.template and (absent := [name for name in self.template.fields if lookup(row.fields, name) is MISSING]):
            log.warning(
                "The reward model was trained with a data.template that uses %s, which this data lacks. "
                "It will see the prompts as they are, so they should look like that template's output.",
                ", ".join(sorted(absent)),
            )
            self.template = None
        return self.template.render(row) if self.template else prompt


def _label_index(labels: dict[int, str], settings: ModelReward | SentimentReward) -> int | None:
    """Return the class to reward, or None if the model gives a single score."""
    if len(labels) == 1:
        if settings.label is not None:
            raise UserError(f"reward.name={settings.name} gives one score and has no classes. Remove reward.label.")
        return None
    wanted = settings.label or ("positive" if isinstance(settings, SentimentReward) else "")
    for index, label in labels.items():
        if label.lower() == wanted.lower():
            return int(index)
    problem = f"has no class {wanted}" if wanted else "has several classes"
    raise UserError(f"reward.name={settings.name} {problem}. Set reward.label to one of: {', '.join(labels.values())}.")
