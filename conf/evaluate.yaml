defaults:
  - hydra/schema: evaluate
  - common
  - _self_
  - hardware: auto
  - data: null
  - reward: sentiment
  - env: python
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  help:
    header: Compare a run's model with its starting model, as in `ppo-evaluate run=RUN`. What you do not set is the run's own.
