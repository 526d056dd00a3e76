"""A request as the built-in engine works on it."""

import math
from collections.abc import Sequence
from concurrent.futures import Future

from ppo_lightning.engines.builtin.step import DecodeStep, RowStatus, SampledToken
from ppo_lightning.engines.engine import Generation, Request
from ppo_lightning.errors import Diverged


class Job:
    def __init__(self, request: Request, step: DecodeStep, version: int, key: int = 0) -> None:
        """A job takes over the slot of the previous job with the same `key`, whose tokens it usually extends."""
        self.request = request
        self.key = key
        self.prompt = tuple(step.backbone.prefixed(request.prompt))
        """The request's prompt, preceded by any soft prompt."""
        self.future: Future[Generation] = Future()
        self._step = step
        self._version = version
        self.restart()

    def restart(self) -> None:
        self.generation = Generation(
            self._version,
            sampling_masks=[] if self._step.decoding.truncates else None,
            readouts=[] if self._step.readout else None,
        )

    @property
    def is_running(self) -> bool:
        return self.generation.finish is None

    @property
    def tokens_left(self) -> int:
        return self.request.max_new_tokens - len(self.generation.tokens)

    def extend(self, sampled: SampledToken, mask: Sequence[int]) -> None:
        """Add a token, and end the generation if the device or a stop string says so."""
        generation = self.generation
        if not math.isfinite(sampled.entropy):
            raise Diverged(
                "The model's outputs are not finite. Use bf16 or fp32 in place of fp16, or lower optim.lr and start "
                "again, or resume from an earlier checkpoint with resume=FILE allow_changes=true."
            )
        generation.tokens.append(int(sampled.token))
        generation.logprobs.append(sampled.logprob)
        generation.entropies.append(sampled.entropy)
        if generation.readouts is not None:
            generation.readouts.append(sampled.readout)
        if generation.sampling_masks is not None:
            generation.sampling_masks.append(mask)
        if sampled.outcome == RowStatus.EOS:
            generation.finish = "eos"
        elif self.request.stops and self.request.stops(generation.tokens):
            generation.finish = "stop"
        elif sampled.outcome == RowStatus.LENGTH:
            generation.finish = "length"
        if generation.finish:
            self.future.set_result(generation)
