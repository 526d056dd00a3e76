import pytest

from tests.engines.conftest import serve  # noqa: F401
from tests.episodes.conftest import roomy  # noqa: F401


@pytest.fixture(autouse=True)
def short_rounds(request, monkeypatch):
    """Only an agent that makes several calls at once needs a round to last."""
    if "parallel" not in request.node.name and "servers" not in request.node.name:
        monkeypatch.setattr("ppo_lightning.rollout.agent_play.ROUND_SECONDS", 0)
