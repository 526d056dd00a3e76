"""Time the calculator recipe's rollout with `env.tools`, and as an ordinary agent on OpenAI's client.

The two alternate in one process, on the same prompts. At temperature 0 they also write the same tokens, unless a
call is malformed.
"""

import argparse
import logging
import time

import torch

from ppo_lightning.config.envs import AgentSettings, PythonEnvironment
from ppo_lightning.config.groups import DataSettings, HardwareSettings, ModelSettings, SamplingSettings
from ppo_lightning.config.rewards import RewardErrorSettings
from ppo_lightning.data.reader import DataReader
from ppo_lightning.engines.local import chat_sampler
from ppo_lightning.envs.building import environment_for
from ppo_lightning.hardware.choosing import inference_placement
from ppo_lightning.pretrained.source import locate_model
from ppo_lightning.rollout.player import Player, starts_of

WAYS = {
    "env.tools": PythonEnvironment(tools=["ppo_lightning.recipes.calculator:calculator"], max_turns=2),
    "env.agent": AgentSettings(agent="ppo_lightning.recipes.calculator_agent:solve"),
}
NEW_TOKENS = 40


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", help="a run of one of the calculator's experiments")
    parser.add_argument("--rollouts", type=int, default=6, help="of each kind, after one that is not timed")
    parser.add_argument("--episodes", type=int, default=16, help="in a rollout")
    parser.add_argument("--temperature", type=float, default=1.0)
    options = parser.parse_args()
    logging.disable(logging.WARNING)

    model = ModelSettings(name=options.model)
    source = locate_model(model)
    data = DataSettings(train="sample:calculator_problems.jsonl", chat_template=True)
    prompts = [found[0].item for _, found in DataReader.for_prompts(data, source, NEW_TOKENS).examples("data.train")]
    sampling = SamplingSettings(max_new_tokens=NEW_TOKENS, temperature=options.temperature)
    sampler = chat_sampler(source, inference_placement(model, HardwareSettings(compile=False)), sampling, data)
    context = sampler.engine.policy.context
    players = {
        name: Player(sampler, environment_for(env, RewardErrorSettings()), context) for name, env in WAYS.items()
    }

    seconds = dict.fromkeys(WAYS, 0.0)
    tokens = dict.fromkeys(WAYS, 0)
    for number in range(options.rollouts + 1):
        rows = range(number * options.episodes, (number + 1) * options.episodes)
        starts = starts_of([prompts[row % len(prompts)] for row in rows], rows, group_size=1)
        for name in sorted(WAYS, reverse=number % 2 == 1):
            began = time.perf_counter()
            episodes = players[name].play(starts)
            if number:
                seconds[name] += time.perf_counter() - began
                tokens[name] += sum(len(episode.target_ids) for episode in episodes)
    for name in WAYS:
        count = options.rollouts
        print(f"{name}: {seconds[name] / count:.2f} s and {tokens[name] / count:.0f} tokens a rollout")
    print(f"The agent takes {seconds['env.agent'] / seconds['env.tools']:.2f} times as long.")


if __name__ == "__main__":
    main()
