"""The stages by name. A stage's config is all that its LightningModule and the DataModule need."""

from ppo_lightning.config.stage_base import StageConfig
from ppo_lightning.config.stage_ppo import PPOConfig
from ppo_lightning.config.stage_supervised import DPOConfig, RewardConfig, SFTConfig

FORMAT_VERSION = 1
"""Of run folders and checkpoints."""

STAGE_CONFIGS: dict[str, type[StageConfig]] = {
    "sft": SFTConfig,
    "reward": RewardConfig,
    "dpo": DPOConfig,
    "ppo": PPOConfig,
}
