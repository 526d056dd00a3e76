stage: reward
output_dir: reward
max_steps: 2
max_epochs: null
resume: null
checkpoint:
  every: 50
  minutes: 15.0
  keep: 2
validation:
  every: 50
  patience: null
logger:
  kind: none
  project: null
sweep:
  metric: null
  best: null
seed: 0
allow_changes: false
model:
  name: base
  dtype: auto
  quantization: null
  trust_remote_code: false
adapter:
  kind: none
data:
  train: rows.jsonl
  val: null
  val_size: null
  subset: null
  columns:
    prompt: null
    completion: null
    score: null
    chosen: null
    rejected: null
  roles:
    user: null
    assistant: null
  template: null
  chat_template: auto
  max_length: null
  min_prompt_tokens: null
  max_prompt_tokens: null
  every_turn: false
optim:
  lr: 3.0e-05
  warmup_steps: 0
  decay_steps: null
  final_lr_share: 0.1
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  max_grad_norm: 1.0
  max_skipped: 5
hardware:
  accelerator: auto
  strategy: auto
  devices: null
  precision: auto
  max_tokens: null
  max_rows: 64
  activation_checkpointing: false
  deterministic: false
  cpu_offload: false
  gather_to_sample: auto
  shard_rewards_from: 1000000000.0
batch_size: 16
dropout: false
reward_model:
  head: linear
  margin: 0.0
