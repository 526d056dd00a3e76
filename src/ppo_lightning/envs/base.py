"""What every kind of `env` has in common."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable

from ppo_lightning.config.groups import ModelSettings
from ppo_lightning.config.rewards import RewardErrorSettings
from ppo_lightning.data.record import Record
from ppo_lightning.errors import UserError
from ppo_lightning.hardware.placement import Placement
from ppo_lightning.rewards.failures import OTHER_FIXES

log = logging.getLogger(__name__)

SLOW_SECONDS = 60
"""After this long without an answer from the user's code, the run says what it is waiting for."""


class EnvironmentFailure(UserError):
    """The user's code has raised an error or hung. `reward_errors` decides what happens next."""


class Env(ABC):
    """What responds to the policy in a run: an `Environment` or an `Agent`."""

    name: str
    """How messages refer to it."""
    has_tools = False
    """Whether it is known to offer tools."""

    def __init__(self, on_error: RewardErrorSettings) -> None:
        self.on_error = on_error
        self._warned_of: set[str] = set()

    @property
    @abstractmethod
    def may_give_rewards(self) -> bool: ...

    @abstractmethod
    def check_rows(self, records: Iterable[Record], has_other_reward: bool = True) -> None:
        """Refuse rows that cannot be played."""

    def load_models(self, model: ModelSettings, placement: Placement) -> None:  # noqa: B027
        """Load any model that it needs."""

    def raise_unless_tolerated(self, failure: str) -> None:
        """Stop the run at an episode's failure, unless `reward_errors` will retry or score the episode."""
        if self.on_error.score is None and not self.on_error.retries:
            raise EnvironmentFailure(f"{failure}\n{OTHER_FIXES}") from None

    def warn_once(self, kind: str, text: str) -> None:
        if kind not in self._warned_of:
            self._warned_of.add(kind)
            log.warning("%s", text)
