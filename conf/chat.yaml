defaults:
  - hydra/schema: chat
  - common
  - _self_
  - hardware: auto
  - adapter: null
  - model: distilgpt2
  - env: python
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  help:
    header: Talk to a model, as in `ppo-chat run=RUN`. /reset forgets the conversation, and /quit or Ctrl-D ends it.
