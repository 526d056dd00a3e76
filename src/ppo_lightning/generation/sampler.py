"""Token prompts in; completions, log-probabilities and finish reasons out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from ppo_lightning.config.groups import SamplingSettings
from ppo_lightning.data.formatter import Formatter
from ppo_lightning.errors import Diverged
from ppo_lightning.generation.prefill import prefill
from ppo_lightning.models.policy import Policy
from ppo_lightning.ranks import Ranks
from ppo_lightning.rl.sampling import draw
from ppo_lightning.seeding import derive_seed
from ppo_lightning.words import count_words, ends_sentence


@dataclass
class Completion:
    """What was sampled after `prompt`. Each list has an entry a token, the one that ended it included."""

    prompt: Sequence[int]
    limit: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    finish: Literal["eos", "stop", "length"] | None = None
    text: str = ""
    """Without special tokens, and up to any stop string."""


class Sampler:
    """A KV-cached decode loop. It draws from exactly the distribution that the scoring pass scores."""

    def __init__(self, policy: Policy, formatter: Formatter, settings: SamplingSettings, max_rows: int) -> None:
        self.policy, self.formatter, self.settings, self.max_rows = policy, formatter, settings, max_rows
        self.eos_ids = formatter.eos_ids(policy.eos_ids) if settings.stop_at_eos else set()
        # A token holds at least a byte, so a stop string that has just ended lies within this many tokens.
        self._stop_window = max((len(stop.encode()) for stop in settings.stop), default=0)

    def sample(self, prompts: Sequence[Sequence[int]], seeds: Sequence[int]) -> list[Completion]:
        """Return a completion for each prompt. Each depends only on the policy, its prompt and its seed."""
        completions = [Completion(prompt, self._limit(seed)) for prompt, seed in zip(prompts, seeds, strict=True)]
        by_length = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
        for start in range(0, len(prompts), self.max_rows):
            rows = by_length[start : start + self.max_rows]
            for _ in self._decode([completions[row] for row in rows], [seeds[row] for row in rows]):
                pass
        return completions

    def sample_on(self, ranks: Ranks, prompts: Sequence[Sequence[int]], seeds: Sequence[int]) -> list[Completion]:
        """Return the same on every rank, each of which samples its share."""
        return ranks.map(lambda own: self.sample(*zip(*own, strict=True)), [*zip(prompts, seeds, strict=True)])

    def stream(self, prompt: Sequence[int], seed: int) -> Iterator[str]:
        """Yield the text of one completion in pieces, each as soon as no later token can change it."""
        completion, sent = Completion(prompt, self._limit(seed)), 0
        for _ in self._decode([completion], [seed]):
            text = completion.text if completion.finish else self._settled(self._text(completion))
            if len(text) > sent:
                yield text[sent:]
                sent = len(text)

    @torch.no_grad()
    def _decode(self, active: list[Completion], seeds: list[int]) -> Iterator[None]:
        """Extend each completion by a token between one yield and the next, until all have finished."""
        noise = torch.stack([self._noise(seed) for seed in seeds]).to(self.policy.device)
        backbone, prompts = self.policy.backbone, [completion.prompt for completion in active]
        hidden, mask, cache = prefill(backbone, prompts, self.settings.max_new_tokens, self.policy.device)
        for position in range(self.settings.max_new_tokens):
            logits, values = self.policy.predict(hidden)
            tokens, logprobs, entropies = self._choose(logits, noise[:, position])
            drawn = (column.tolist() for column in (tokens, logprobs, entropies, values))
            for completion, *step in zip(active, *drawn, strict=True):
                self._extend(completion, *step)
            yield
            going = [row for row, completion in enumerate(active) if completion.finish is None]
            if not going:
                return
            if len(going) < len(active):
                active, rows = [active[row] for row in going], torch.tensor(going, device=mask.device)
                tokens, mask, noise = tokens[rows], mask[rows], noise[rows]
                cache.reorder_cache(rows)
            mask = torch.cat([mask, mask.new_ones(len(mask), 1)], dim=1)
            hidden, cache = backbone.step(tokens[:, None], mask, cache)

    def _limit(self, seed: int) -> int:
        highest = self.settings.max_new_tokens
        lowest = self.settings.lowest_limit or highest
        return lowest + derive_seed(seed, "limit") % (highest - lowest + 1)

    def _noise(self, seed: int) -> Tensor:
        return 1 - torch.rand(self.settings.max_new_tokens, 2, generator=torch.Generator().manual_seed(seed))

    def _choose(self, logits: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return a token, its log-probability and the distribution's entropy, each [rows]."""
        temperature = self.settings.temperature
        logprobs = (logits if temperature in (0, 1) else logits / temperature).log_softmax(1)
        probs = logprobs.exp()
        tokens = draw(probs, noise) if temperature else logprobs.argmax(1)
        entropies = -probs.mul_(logprobs).sum(1)
        if not entropies.isfinite().all():
            raise Diverged(
                "The model's outputs are not finite. Use bf16 or fp32 in place of fp16, or lower optim.lr and start "
                "again, or go on from an earlier checkpoint with resume=FILE allow_changes=true."
            )
        return tokens, logprobs.gather(1, tokens[:, None])[:, 0], entropies

    def _extend(self, completion: Completion, token: int, logprob: float, entropy: float, value: float) -> None:
        completion.tokens.append(token)
        completion.logprobs.append(logprob)
        completion.entropies.append(entropy)
        completion.values.append(value)
        if token in self.eos_ids:
            completion.finish = "eos"
        elif self._ends_in_stop(completion) or self._ends_sentence(completion):
            completion.finish = "stop"
        elif len(completion.tokens) == completion.limit:
            completion.finish = "length"
        if completion.finish:
            completion.text = self._text(completion)

    def _ends_in_stop(self, completion: Completion) -> bool:
        if not self._stop_window:
            return False
        earlier, latest = completion.tokens[: -self._stop_window], completion.tokens[-self._stop_window :]
        text = self.formatter.decode(latest, after=[*completion.prompt[-4:], *earlier[-4:]])
        return any(stop in text for stop in self.settings.stop)

    def _ends_sentence(self, completion: Completion) -> bool:
        if (words := self.settings.sentence_after_words) is None:
            return False
        return ends_sentence(text := self._text(completion)) and count_words(text) >= words

    def _text(self, completion: Completion) -> str:
        tokens = completion.tokens[:-1] if completion.finish == "eos" else completion.tokens
        text = self.formatter.decode(tokens, after=completion.prompt, special=False)
        end = min((text.index(stop) for stop in self.settings.stop if stop in text), default=None)
        return text[:end].removeprefix(" ") if self.formatter.format.chat else text[:end]

    def _settled(self, text: str) -> str:
        """Return `text` without an ending that may yet become a stop string, or is half a character."""
        text = text.rstrip("\N{REPLACEMENT CHARACTER}")
        begun = (n for stop in self.settings.stop for n in range(1, len(stop)) if text.endswith(stop[:n]))
        return text[: len(text) - max(begun, default=0)]
