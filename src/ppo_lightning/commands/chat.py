"""`ppo-chat`"""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from typing import TYPE_CHECKING

from ppo_lightning.commands.app import Values, name_run_as_model, over_run, parse_tool, run_command
from ppo_lightning.config.commands import ChatConfig
from ppo_lightning.config.envs import EpisodeSettings, NoEnvironment, PythonEnvironment, SimulatedUser
from ppo_lightning.config.groups import DataSettings
from ppo_lightning.config.rewards import RewardErrorSettings
from ppo_lightning.data.conversations import Message, message
from ppo_lightning.data.rows import Row
from ppo_lightning.errors import UserError
from ppo_lightning.runs.run_folder import RunFolder
from ppo_lightning.seeding import derive_seed
from ppo_lightning.terminal import printable

if TYPE_CHECKING:
    from ppo_lightning.envs.environment import Environment
    from ppo_lightning.generation.builtin import BuiltinEngine
    from ppo_lightning.generation.sampler import Sampler

log = logging.getLogger(__name__)


def main() -> None:
    run_command("chat", _chat)


def _chat(values: Values, given: list[str]) -> None:
    trained = RunFolder(str(values["run"]))
    settings = trained.read_config() if values["run"] and trained.config.exists() else {}
    config = parse_tool(ChatConfig, over_run(settings, values, given, ("env",)), given, unused=("hardware.max_rows",))
    name_run_as_model(config, given)
    if config.system and not config.is_conversation:
        raise UserError("system needs a conversation. Remove it, or chat_template=false.")
    environment = _environment(config)
    sampler = _load(config)
    start = [message("system", config.system)] if config.system else []
    history = list(start)
    for turn, line in enumerate(_lines()):
        if line == "/reset":
            history = list(start)
            continue
        if config.is_conversation and (token := sampler.formatter.special_in(line)):
            log.warning("The model reads %s as its special token, and not as text.", token)
        if environment:
            history = _play(sampler, environment, history, line, derive_seed(config.seed, "chat", turn))
            continue
        history.append(message("user", line))
        ids, _ = sampler.formatter.prompt_ids(history if config.is_conversation else line)
        reply = ""
        with suppress(KeyboardInterrupt):  # Ctrl-C ends the reply, and not the chat.
            for piece in sampler.stream(ids, derive_seed(config.seed, "chat", turn)):
                reply += piece
                print(printable(piece), end="", flush=True)
        print(flush=True)
        history.append(message("assistant", reply.strip()))


def _environment(config: ChatConfig) -> "Environment | None":
    """Whoever types takes the place of a simulated user."""
    from ppo_lightning.envs.environment import Environment

    if config.env is None or isinstance(config.env, NoEnvironment):
        return None
    if not config.is_conversation:
        raise UserError("An env holds a conversation. Remove chat_template=false, or set env=none.")
    if isinstance(settings := config.env, SimulatedUser):
        if not settings.tools:
            return None
        settings = PythonEnvironment(**{x.name: getattr(settings, x.name) for x in fields(EpisodeSettings)})
    environment = Environment(settings, RewardErrorSettings())
    if environment.factory:
        log.info(
            'Each line starts an episode of %s: a prompt, or a row such as {} or {"name": "value"}.', environment.name
        )
    return environment


def _play(
    sampler: "Sampler[BuiltinEngine]", environment: "Environment", history: list[Message], line: str, seed: int
) -> list[Message]:
    """Play and print one episode. Return the conversation to go on with, which an environment's `step` has ended."""
    from ppo_lightning.data.examples import Prompt
    from ppo_lightning.data.layouts import Record
    from ppo_lightning.rollout.episode import as_sample, transcript
    from ppo_lightning.rollout.player import Player, starts_of

    columns = {"prompt": line}
    try:
        columns = json.loads(line) if environment.factory and line.lstrip().startswith("{") else columns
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
    sample, interaction = as_sample(record, episode), episode.interaction
    assert interaction is not None
    if not interaction.gives_rewards:
        sample["turns"] = [{}] * len(episode.spans)
    opening = [("user", sample["prompt"][-1]["content"])] if sample["prompt"][-1:] != question else []
    for speaker, text in (*opening, *transcript(sample)):
        print(printable(f"{speaker}: {text}"), flush=True)
    return history if hasattr(player.environments[seed], "step") else interaction.messages


def _load(config: ChatConfig) -> "Sampler[BuiltinEngine]":
    from ppo_lightning.commands.devices import inference_placement
    from ppo_lightning.generation.local import chat_sampler
    from ppo_lightning.pretrained import locate_model

    wish = config.data.chat_template if config.chat_template else False
    data = DataSettings(chat_template=wish, chat_template_kwargs=config.data.chat_template_kwargs)
    placement = inference_placement(config.model, config.hardware)
    return chat_sampler(locate_model(config.model), placement, config.sampling, data)


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        log.info("/reset forgets the conversation. /quit or Ctrl-D ends it.")
    with suppress(EOFError):
        while (line := input("> " if sys.stdin.isatty() else "")) != "/quit":
            if line.strip():
                yield line
