"""The conversation of `ppo-chat`. With tools or an environment, each typed line starts an episode."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields

from ppo_lightning.config.commands import ChatConfig
from ppo_lightning.config.envs import EpisodeSettings, PythonEnvironment, SimulatedUser, makes_prompts
from ppo_lightning.config.groups import DataSettings
from ppo_lightning.config.rewards import RewardErrorSettings
from ppo_lightning.data.examples import Prompt
from ppo_lightning.data.record import Record
from ppo_lightning.data.rows import Row
from ppo_lightning.engines.builtin.engine import BuiltinEngine
from ppo_lightning.engines.local import chat_sampler
from ppo_lightning.engines.sampler import Sampler
from ppo_lightning.envs.agents.agent import Agent
from ppo_lightning.envs.building import environment_for
from ppo_lightning.envs.environment import Environment
from ppo_lightning.errors import UserError
from ppo_lightning.hardware.choosing import inference_placement
from ppo_lightning.pretrained.source import locate_model
from ppo_lightning.rollout.player import Player, starts_of
from ppo_lightning.rollout.samples import as_sample, transcript
from ppo_lightning.runs.terminal import printable
from ppo_lightning.seeding import derive_seed
from ppo_lightning.text.conversations import Message, message

log = logging.getLogger(__name__)


def chat(config: ChatConfig) -> None:
    environment = _environment(config)
    template = config.data.chat_template if config.chat_template else False
    data = DataSettings(chat_template=template, chat_template_kwargs=config.data.chat_template_kwargs)
    placement = inference_placement(config.model, config.hardware)
    sampler = chat_sampler(locate_model(config.model), placement, config.sampling, data)
    opening = [message("system", config.system)] if config.system else []
    history = opening
    for turn, line in enumerate(_typed_lines()):
        seed = derive_seed(config.seed, "chat", turn)
        if line == "/reset":
            history = opening
        elif environment:
            history = _play_episode(sampler, environment, history, line, seed)
        else:
            history = [*history, message("user", line)]
            reply = _stream_reply(sampler, history if config.is_conversation else line, seed)
            history.append(message("assistant", reply))


def _typed_lines() -> Iterator[str]:
    if sys.stdin.isatty():
        log.info("/reset forgets the conversation. /quit or Ctrl-D ends it.")
    with suppress(EOFError):
        while (line := input("> " if sys.stdin.isatty() else "")) != "/quit":
            if line.strip():
                yield line


def _stream_reply(sampler: Sampler[BuiltinEngine], prompt: str | list[Message], seed: int) -> str:
    ids, _ = sampler.formatter.prompt_ids(prompt)
    reply = ""
    with suppress(KeyboardInterrupt):  # Ctrl-C ends the reply, and not the chat.
        for piece in sampler.stream(ids, seed):
            reply += piece
            print(printable(piece), end="", flush=True)
    print(flush=True)
    return reply.strip()


def _environment(config: ChatConfig) -> Environment | Agent | None:
    """Return the chat's environment. The person at the keyboard replaces a simulated user, whose tools remain."""
    settings = config.env
    if isinstance(settings, SimulatedUser):
        if not settings.tools:
            return None
        settings = PythonEnvironment(**{field.name: getattr(settings, field.name) for field in fields(EpisodeSettings)})
    environment = environment_for(settings, RewardErrorSettings())
    if environment and makes_prompts(settings):
        names = environment.columns if isinstance(environment, Agent) else []
        row = json.dumps({name: "value" for name in names or ["name"] if name != "seed"})
        log.info("Each line starts an episode of %s: a prompt, or a row such as %s.", environment.name, row)
    return environment


def _play_episode(
    sampler: Sampler[BuiltinEngine], environment: Environment | Agent, history: list[Message], line: str, seed: int
) -> list[Message]:
    """Play and print one episode, and return the new history. An agent or an environment with `step` keeps none."""
    is_row = makes_prompts(environment.settings) and line.lstrip().startswith("{")
    try:
        columns = json.loads(line) if is_row else {"prompt": line}
    except ValueError:
        log.error('Error: that row is not JSON. Write it like {"name": "value"}.')
        return history
    question = [message("user", str(columns["prompt"]))] if "prompt" in columns else []
    record = Record(Row(columns, "this line"), [*history, *question])
    player = Player(sampler, environment, sampler.engine.policy.context)
    try:
        (episode,) = player.play(starts_of([Prompt(record, [])], [seed], group_size=1))
    except UserError as error:
        log.error("Error: %s", error)
        return history
    except KeyboardInterrupt:
        return history
    assert episode.interaction is not None
    sample = as_sample(record, episode)
    if not episode.interaction.gives_rewards:
        sample["turns"] = [{}] * len(episode.spans)
    opening = [("user", sample["prompt"][-1]["content"])] if sample["prompt"][-1:] != question else []
    for speaker, text in (*opening, *transcript(sample)):
        print(printable(f"{speaker}: {text}"), flush=True)
    starts_afresh = isinstance(environment, Agent) or hasattr(episode.environment, "step")
    return history if starts_afresh else episode.interaction.messages
