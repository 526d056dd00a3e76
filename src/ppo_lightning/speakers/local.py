"""A model loaded here, on the project's sampler."""

import logging
from collections.abc import Callable
from dataclasses import replace

from ppo_lightning.config.groups import DataSettings, EndpointSettings, ModelSettings, SamplingSettings
from ppo_lightning.data.formatter import Formatter
from ppo_lightning.data.source import prompt_room
from ppo_lightning.errors import UserError
from ppo_lightning.models.loading import Placement
from ppo_lightning.models.policy import load_policy
from ppo_lightning.pretrained import Source, locate_model
from ppo_lightning.rollout.sampler import Sampler
from ppo_lightning.speakers.endpoint import Endpoint
from ppo_lightning.speakers.speaker import Request, Speaker

log = logging.getLogger(__name__)


class Local(Speaker):
    def __init__(self, name: str, sampler: Sampler) -> None:
        super().__init__(name, sampler.settings)
        self.sampler, self._has_cut = sampler, False

    def ask(self, requests: dict[int, Request], keep: Callable[[int, str], None]) -> None:
        keys, size = list(requests), self.sampler.max_rows
        for batch in (keys[start : start + size] for start in range(0, len(keys), size)):
            prompts, seeds = [self._ids(requests[key]) for key in batch], [requests[key].seed for key in batch]
            for key, completion in zip(batch, self.sampler.sample(prompts, seeds), strict=True):
                keep(key, completion.text)

    def _ids(self, request: Request) -> list[int]:
        ids, cut = self.sampler.formatter.prompt_ids(request.messages)
        if cut and not self._has_cut:
            log.warning(
                "%s: too long for %s, so its start is cut, as that of any later one will be.", request.where, self.name
            )
        self._has_cut |= cut
        return ids


def open_speaker(
    model: ModelSettings,
    endpoint: EndpointSettings,
    sampling: SamplingSettings,
    placement: Placement,
    max_rows: int,
    group: str = "model",
) -> Speaker:
    """Return the model of that name at the endpoint or, if that has no URL, loaded here."""
    if endpoint.url:
        if model != ModelSettings(name=model.name):
            raise UserError(
                f"With endpoint.url, the server loads the model. Of {group}'s settings, give only the name."
            )
        return Endpoint(model.name, endpoint, sampling)
    if endpoint != EndpointSettings():
        raise UserError("The endpoint's settings do nothing without its address. Set endpoint.url.")
    source = locate_model(model, group)
    return Local(model.name, chat_sampler(source, placement.for_reward(source, model.quantization), sampling, max_rows))


def chat_sampler(
    source: Source, placement: Placement, sampling: SamplingSettings, max_rows: int, chat: bool = True
) -> Sampler:
    """Return a sampler that holds conversations or, without `chat`, continues plain text."""
    tokenizer, room = source.tokenizer(), prompt_room(source.context(), sampling.max_new_tokens)
    formatter = Formatter.choose(tokenizer, DataSettings(chat_template=chat), room, asks=True)
    if chat and not tokenizer.chat_template:
        log.info("%s was not trained to chat, so it gets a transcript of `Human:` and `Assistant:`.", source.top)
        sampling = replace(sampling, stop=[*sampling.stop, "\nHuman:"])
    return Sampler(load_policy(source, placement), formatter, sampling, max_rows)
