"""A run's `env`: its tools, and the factory of each episode's environment."""

import asyncio
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from ppo_lightning.config.envs import EpisodeSettings, PythonEnvironment, SimulatedUser
from ppo_lightning.config.groups import ModelSettings
from ppo_lightning.config.rewards import RewardErrorSettings
from ppo_lightning.data.record import Record
from ppo_lightning.data.rows import Row
from ppo_lightning.envs import protocol
from ppo_lightning.envs.base import Env
from ppo_lightning.envs.simulated_user import Person, User
from ppo_lightning.envs.tools import Toolbox, check_chosen, chosen_tools, methods_as_tools
from ppo_lightning.errors import UserError
from ppo_lightning.hardware.placement import Placement
from ppo_lightning.user_code.background import Caller
from ppo_lightning.user_code.loading import load_together


class Environment(Env):
    def __init__(
        self,
        settings: EpisodeSettings,
        on_error: RewardErrorSettings,
        factory: Callable[[], Any] | None = None,
        tools: Sequence[Callable[..., Any]] = (),
    ) -> None:
        """A `factory` takes the place of `env.factory`, and `tools` join `env.tools`."""
        super().__init__(on_error)
        self.settings = settings
        named = settings.factory if isinstance(settings, PythonEnvironment) and factory is None else None
        references = [(tool, "env.tools") for tool in settings.tools]
        loaded = load_together([*references, (named, "env.factory")] if named else references)
        self.person = Person(settings) if isinstance(settings, SimulatedUser) else None
        self.factory = loaded.pop() if named else factory
        self.name = "the simulated user" if self.person else getattr(self.factory, "__name__", "env.factory")
        self.tools = [*loaded, *tools]
        self.slots = asyncio.Semaphore(settings.concurrency or sys.maxsize)
        self.idle_objects: list[tuple[Any, Caller]] = []
        """TRL-style environments, each with its thread, that a new episode may reset and reuse."""
        self.used_objects: list[tuple[Any, Caller]] = []
        """The environments of the latest episodes, which a reward may still read."""
        self._check()

    def release_objects(self) -> None:
        self.idle_objects += self.used_objects
        self.used_objects = []

    def tools_chosen_by(self, row: Row) -> list[str] | None:
        """Return the tools that the row's `tools` column names, or None if there are no tools or `reset` takes it."""
        is_class = inspect.isclass(self.factory)
        may_have_tools = self.has_tools or (self.factory is not None and not is_class)
        return chosen_tools(row) if may_have_tools and not (is_class and protocol.takes_tools(self.factory)) else None

    @property
    def may_give_rewards(self) -> bool:
        """What a factory function's objects do is not known until they are made."""
        is_known = self.factory is None or inspect.isclass(self.factory)
        return not is_known or protocol.gives_rewards(self.factory)

    def check_rows(self, records: Iterable[Record], has_other_reward: bool = True) -> None:
        """Refuse rows that cannot be played. A factory function's objects are checked later, when they are made."""
        is_known = self.factory is None or inspect.isclass(self.factory)
        if not has_other_reward and not self.may_give_rewards:
            raise UserError(
                "With reward=none, nothing would score an episode: only an environment's step or get_reward does. "
                "Choose a reward, such as reward=number or reward=function."
            )
        for record in records:
            if is_known:
                check_chosen(self.tools_chosen_by(record.row), self._toolbox, record.row)
            if inspect.isclass(self.factory):
                protocol.reset_arguments(self.factory, self.name, record.row, seed=0)
            elif self.person:
                self.person.instruction.render(record.row)
            if not record.prompt and self.factory is None:
                raise record.row.error(
                    "there is no prompt, and no environment's reset gives one. Set data.train to prompts."
                )

    def factory_for(self, record: Record) -> Callable[[], Any] | None:
        return partial(User, self.person, record) if self.person else self.factory

    def load_models(self, model: ModelSettings, placement: Placement) -> None:
        if self.person and not hasattr(self.person, "client"):
            self.person.load(model, placement)

    def _check(self) -> None:
        if self.factory is None and not self.tools and not self.person:
            raise UserError("env=python needs something to answer the model. Set env.factory, env.tools or both.")
        if self.factory is not None and not callable(self.factory):
            raise UserError(
                f"env= got an object of {type(self.factory).__name__}. Each episode needs its own: pass the class."
            )
        is_class = inspect.isclass(self.factory)
        tools = Toolbox([*self.tools, *(methods_as_tools(self.factory) if is_class else ())])
        self._toolbox = tools
        self.has_tools = bool(tools.functions)
        if self.factory is not None:
            protocol.check_factory(self.factory, self.name)
        if is_class:
            protocol.check_methods(self.factory, self.name, bool(tools.functions))
