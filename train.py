"""Train a stage: `python train.py stage=ppo model=llama7b`. The same as `ppo-train`."""

from ppo_lightning.commands.train import main

if __name__ == "__main__":
    main()
