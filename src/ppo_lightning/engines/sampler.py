"""Completions as text: the `sampling` settings, stop strings and decoding, around an engine."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile, zip_longest
from typing import Any, Generic, Self, TypeVar

from ppo_lightning.config.engines import EngineSettings, VllmSettings
from ppo_lightning.config.groups import SamplingSettings, new_tokens_within
from ppo_lightning.engines.builtin.engine import BuiltinEngine
from ppo_lightning.engines.builtin.step import Readout
from ppo_lightning.engines.engine import Decoding, Engine, Generation, Request
from ppo_lightning.engines.vllm.engine import VllmEngine
from ppo_lightning.engines.vllm.served import ServedEngine
from ppo_lightning.errors import UserError
from ppo_lightning.hardware.ranks import Ranks
from ppo_lightning.kernels.fast_paths import warn_of_failures
from ppo_lightning.models.policy import Policy
from ppo_lightning.pretrained.source import Source
from ppo_lightning.seeding import derive_seed
from ppo_lightning.text.formatter import Formatter
from ppo_lightning.text.parsing import Finish, Turn
from ppo_lightning.text.sequences import Rows
from ppo_lightning.text.words import count_words, ends_sentence

log = logging.getLogger(__name__)

OPENING_TOKENS = 32

OwnEngine = TypeVar("OwnEngine", bound=Engine, covariant=True)


@dataclass(kw_only=True)
class Completion(Generation):
    prompt: Sequence[int]
    turn: Turn

    @property
    def text(self) -> str:
        return self.turn.text


class Sampler(Generic[OwnEngine]):
    def __init__(self, engine: OwnEngine, formatter: Formatter, settings: SamplingSettings, eos_ids: set[int]) -> None:
        self.engine = engine
        self.formatter = formatter
        self.settings = settings
        self.eos_ids = eos_ids
        self._unwritten = formatter.unwritten_ids(eos_ids)
        self._stop_strings = settings.stop

    def with_stops(self, stop_strings: Sequence[str]) -> Self:
        """Return a sampler whose completions also end at these strings."""
        sampler = copy(self)
        sampler._stop_strings = [*self._stop_strings, *stop_strings]
        return sampler

    def of_source(self, name: str) -> Self:
        """Return the sampler that parses turns in the format of one of `data.sources`."""
        sampler = copy(self)
        sampler.formatter = self.formatter.of_source(name)
        return sampler

    def sample(
        self,
        prompts: Rows,
        seeds: Sequence[int],
        unfinished: Sequence[bool] = (),
        tools: Sequence[Sequence[dict[str, Any]]] = (),
    ) -> list[Completion]:
        """Return a completion for each prompt. Each depends only on the policy, its prompt and its seed.

        A prompt that is `unfinished` ends within the assistant's turn. Calls are read where a prompt offers `tools`.
        """
        generations = self.engine.generate_all([self.request(*row) for row in zip(prompts, seeds, strict=True)])
        return [
            Completion(
                **vars(generation), prompt=prompt, turn=self.turn(prompt, generation, bool(is_begun), offered or ())
            )
            for prompt, generation, is_begun, offered in zip_longest(prompts, generations, unfinished, tools)
        ]

    def sample_on(
        self, ranks: Ranks, prompts: Rows, seeds: Sequence[int], unfinished: Sequence[bool] = ()
    ) -> list[Completion]:
        """Like `sample`, with each rank sampling its share. Every rank gets all completions."""
        return ranks.map(
            lambda share: self.sample(*zip(*share, strict=True)), [*zip_longest(prompts, seeds, unfinished)]
        )

    def stream(self: "Sampler[BuiltinEngine]", prompt: Sequence[int], seed: int) -> Iterator[str]:
        """Yield the text of one completion in pieces, each as soon as no later token can change it."""
        sent = 0
        for so_far in self.engine.stream(self.request(prompt, seed)):
            text = self.text(prompt, so_far.tokens, so_far.finish)
            text = text if so_far.finish else self._settled(text)
            if len(text) > sent:
                yield text[sent:]
                sent = len(text)

    def require_room(self, prompts: Rows, plays_episodes: bool = False) -> None:
        """Refuse, at the start, prompts that are too long for the server. An episode needs room for only one token."""
        longest = max(map(len, prompts), default=0)
        new = 1 if plays_episodes else self.settings.max_new_tokens
        context = self.engine.context
        if context and longest + new > context:
            raise UserError(
                f"The server takes {context} tokens, but the longest prompt has {longest}, and {new} may follow it. "
                f"Start it with --max-model-len {longest + new}, or lower sampling.max_new_tokens or data.max_length."
            )

    def request(self, prompt: Sequence[int], seed: int, max_tokens: int = sys.maxsize) -> Request:
        """Return the engine's request for a prompt. `max_tokens` limits the prompt and the completion together."""
        highest = self.settings.max_new_tokens
        lowest = self.settings.lowest_limit or highest
        limit = lowest + derive_seed(seed, "limit") % (highest - lowest + 1)
        may_stop = self._stop_strings or self.settings.sentence_after_words
        stops = partial(self._stops, prompt) if may_stop else None
        return Request(prompt, seed, min(limit, max_tokens - len(prompt)), stops, self._stop_strings)

    def _stops(self, prompt: Sequence[int], tokens: Sequence[int]) -> bool:
        return self._ends_in_stop(prompt, tokens) or self._ends_sentence(prompt, tokens)

    def _ends_in_stop(self, prompt: Sequence[int], tokens: Sequence[int]) -> bool:
        if not self._stop_strings:
            return False
        # A token holds at least a byte, so a stop string that has just ended lies within this many tokens.
        window = max(len(stop.encode()) for stop in self._stop_strings)
        earlier = tokens[:-window]
        latest = tokens[-window:]
        text = self.formatter.decode(latest, after=[*prompt[-4:], *earlier[-4:]])
        return any(stop in text for stop in self._stop_strings)

    def _ends_sentence(self, prompt: Sequence[int], tokens: Sequence[int]) -> bool:
        if self.settings.sentence_after_words is None:
            return False
        text = self.text(prompt, tokens, None)
        return ends_sentence(text) and count_words(text) >= self.settings.sentence_after_words

    def turn(
        self,
        prompt: Sequence[int],
        generation: Generation,
        is_begun: bool = False,
        tools: Sequence[dict[str, Any]] = (),
    ) -> Turn:
        """Parse the turn that was sampled after `prompt`. `is_begun` says that the prompt ends within that turn."""
        formatter = self.formatter
        family = self.formatter.family
        text, stop = self._until_stop(prompt, generation.tokens, generation.finish, is_begun)
        # If the prompt has begun the turn, its reasoning tag may lie far back.
        backwards = prompt[::-1] if is_begun else prompt[: -OPENING_TOKENS - 1 : -1]
        end = [*takewhile(lambda id_: id_ not in self._unwritten, backwards)][::-1]
        opening = family.parser.open_thought(formatter.decode(end), is_begun or not formatter.format.chat)
        turn = (family.call_parser if tools else family.parser).parse(
            text, opening, tools, stop, generation.finish != "eos"
        )
        if tools and not turn.calls and generation.tokens[-1] == family.call_end != family.reply_end:
            turn = turn._replace(has_broken_call=True)
        return turn._replace(finish=generation.finish, stop=stop, is_reply=formatter.format.chat)

    def text(self, prompt: Sequence[int], tokens: Sequence[int], finish: Finish | None) -> str:
        return self._until_stop(prompt, tokens, finish, is_begun=False)[0]

    def _until_stop(
        self, prompt: Sequence[int], tokens: Sequence[int], finish: Finish | None, is_begun: bool
    ) -> tuple[str, str]:
        """Return the text before the first stop string, and that string."""
        text = self.formatter.decode(self.written(tokens[:-1] if finish == "eos" else tokens), after=prompt)
        end, stop = min(
            ((text.index(stop), stop) for stop in self._stop_strings if stop in text), default=(len(text), "")
        )
        # A space at the start of a turn belongs to the chat format.
        return text[:end].removeprefix(" ") if self.formatter.format.chat and not is_begun else text[:end], stop

    def written(self, tokens: Sequence[int]) -> list[int]:
        return [id_ for id_ in tokens if id_ not in self._unwritten]

    def _settled(self, text: str) -> str:
        """Return `text` without an ending that may yet become a stop string, or is half a character."""
        text = text.rstrip("\N{REPLACEMENT CHARACTER}")
        begun = (n for stop in self._stop_strings for n in range(1, len(stop)) if text.endswith(stop[:n]))
        return text[: len(text) - max(begun, default=0)]


def builtin_sampler(
    policy: Policy,
    formatter: Formatter,
    settings: SamplingSettings,
    readout: Readout | None = None,
    trains: bool = False,
) -> Sampler[BuiltinEngine]:
    """Return a sampler over the built-in engine. `readout` and `trains` are passed to `BuiltinEngine`."""
    settings = _within_context(settings, policy.context)
    eos_ids, decoding = _decoding(policy.eos_ids, formatter, settings)
    engine = BuiltinEngine(policy, decoding, settings.max_new_tokens, readout, trains)
    if not trains:
        warn_of_failures(policy.fast_paths | engine.fast_paths)
    return Sampler(engine, formatter, settings, eos_ids)


def open_sampler(
    policy: Policy,
    formatter: Formatter,
    settings: SamplingSettings,
    engine: EngineSettings,
    readout: Readout | None = None,
    trains: bool = False,
) -> Sampler[Engine]:
    """Return a sampler over the engine that the settings choose. Only the built-in one computes a `readout`."""
    if not isinstance(engine, VllmSettings):
        return builtin_sampler(policy, formatter, settings, readout, trains)
    settings = _within_context(settings, policy.context)
    eos_ids, decoding = _decoding(policy.eos_ids, formatter, settings)
    remote = VllmEngine(policy, engine, decoding)
    if not trains:
        with ExitStack() as unless_it_works:
            unless_it_works.callback(remote.close)
            remote.sync_weights(0)  # In training, each step says which version its weights are.
            unless_it_works.pop_all()
    return Sampler(remote, formatter, settings, eos_ids)


def sampler_without_weights(
    source: Source, ranks: Ranks, formatter: Formatter, settings: SamplingSettings, engine: EngineSettings
) -> Sampler[Engine] | None:
    """Return a sampler that loads no weights, if the servers were started on this model, and otherwise None."""
    if not isinstance(engine, VllmSettings):
        return None
    settings = _within_context(settings, source.sampling_context())
    eos_ids, decoding = _decoding(source.eos_ids(), formatter, settings)
    served = ServedEngine(ranks, engine, decoding)
    return Sampler(served, formatter, settings, eos_ids) if served.started_on(source) else None


def _within_context(settings: SamplingSettings, context: int | None) -> SamplingSettings:
    limit = new_tokens_within(context, settings.max_new_tokens)
    if limit == settings.max_new_tokens:
        return settings
    log.info("The model's context is only %d tokens, so a completion gets at most %d.", context, limit)
    return replace(
        settings, max_new_tokens=limit, lowest_limit=settings.lowest_limit and min(settings.lowest_limit, limit)
    )


def _decoding(of_model: set[int], formatter: Formatter, settings: SamplingSettings) -> tuple[set[int], Decoding]:
    """Return the tokens that end a turn, and how tokens are sampled."""
    eos_ids = formatter.eos_ids(of_model)
    top_p = None if settings.top_p == 1 else settings.top_p  # Else each token's mask is the whole vocabulary.
    stops_at = frozenset(eos_ids if settings.stop_at_eos else ())
    return eos_ids, Decoding(settings.temperature, settings.top_k, top_p, stops_at)
