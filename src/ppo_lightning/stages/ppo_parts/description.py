"""PPO's lines in the description that a run prints when it starts."""

from ppo_lightning.config.groups import SamplingSettings
from ppo_lightning.config.stage_ppo import PPOConfig
from ppo_lightning.envs.agents.agent import Agent
from ppo_lightning.rewards.by_source import SourceRewards
from ppo_lightning.rewards.terms import RewardTerms
from ppo_lightning.stages.ppo_parts.setup import Task
from ppo_lightning.teachers.finding import TeacherSource


def describe_ppo(
    config: PPOConfig, task: Task, teacher: TeacherSource | None, sampling: SamplingSettings, kl_coef: float
) -> dict[str, str]:
    """Describe PPO's settings. `sampling` comes from the sampler, which has fitted the length to the context."""
    rewards = task.reward.by_source if isinstance(task.reward, SourceRewards) else {"": task.reward}
    groups = f", in groups of {config.group_size}" if config.group_size > 1 else ""
    target = f", steered towards a KL of {config.ppo.kl.target:g}" if config.ppo.kl.target else ""
    return {
        **{f"reward {name}".strip(): _describe_reward(reward, task) for name, reward in rewards.items()},
        **({"teacher": f"{teacher}, at a weight of {config.teacher.coef:g}"} if teacher else {}),
        "length": f"up to {sampling.max_new_tokens} new tokens, at temperature {sampling.temperature:g}",
        "rollout": f"{config.ppo.rollout_size} completions a step{groups}, with {config.ppo.advantage} advantages",
        "KL coefficient": f"{kl_coef:g}{target}",
        "KL per step": f"at most about {config.kl_per_step:g}" if config.kl_per_step else "as optim.lr makes it",
    }


def _describe_reward(reward: RewardTerms, task: Task) -> str:
    parts = []
    for term in reward.terms:
        model = getattr(getattr(term.reward, "settings", None), "name", None)
        parts.append(f"{term.name} ({model})" if model else term.name)
    if task.environment and task.environment.may_give_rewards:
        parts.append(f"any that the {'agent' if isinstance(task.environment, Agent) else 'environment'} gives")
    return ", ".join(parts) or "none"
