defaults:
  - hydra/schema: dialogues
  - common
  - _self_
  - hardware: auto
  - adapter: null
  - data: null
  - model: smollm2
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  help:
    header: Have two models talk, as in `ppo-dialogues dialogues=100 model.name=ASSISTANT person.name=PERSON`.
