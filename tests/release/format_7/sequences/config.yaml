format_version: 7
stage: ppo
output_dir: sequences
max_steps: 2
max_epochs: null
resume: null
log_samples: 2
checkpoint:
  every: 50
  minutes: 15.0
  keep: 1
validation:
  reward: null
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
  name: chat
  dtype: auto
  quantization: null
  trust_remote_code: false
adapter:
  kind: lora
  r: 1
  alpha: null
  target_modules: null
  experts: null
  layers: null
data:
  train: prompts.jsonl
  val: null
  val_size: 2
  split_seed: null
  subset: null
  filter: null
  score_map: null
  columns:
    prompt: null
    completion: null
    score: null
    chosen: null
    rejected: null
    conversation: null
  roles:
    user: null
    assistant: null
  template: null
  chat_template: auto
  chat_template_kwargs: null
  max_length: null
  min_prompt_tokens: null
  max_prompt_tokens: null
  every_turn: false
  sources: null
optim:
  lr: 0.001
  warmup_steps: 0
  decay_steps: 100
  final_lr_share: 0.1
  betas:
  - 0.7
  - 0.99
  weight_decay: 0.0
  max_grad_norm: 1.0
  max_skipped: 5
hardware:
  accelerator: auto
  strategy: auto
  devices: null
  precision: 32-true
  max_tokens: null
  max_rows: null
  activation_checkpointing: null
  compile: auto
  kernels: true
  deterministic: false
  cpu_offload: false
  gather_to_sample: auto
  shard_rewards_from: 1000000000.0
  timeout_s: 7200.0
critic:
  kind: shared
  lr: 0.03
  warmup_steps: 0
reward:
  kind: none
teacher:
  name: null
  url: null
  context: null
  coef: 1.0
  quantization: null
  trust_remote_code: false
  key_variable: null
  concurrency: 64
  timeout: 900.0
  retries: 16
env:
  kind: agent
  agent: own_agent.py:solve
  command: []
  cwd: null
  max_turns: 32
  max_tokens: null
  concurrency: null
engine:
  kind: builtin
sampling:
  max_new_tokens: 4
  lowest_limit: null
  temperature: 1.0
  top_k: null
  top_p: null
  stop: []
  stop_at_eos: true
  sentence_after_words: null
ppo:
  rollout_size: 3
  minibatch_size: null
  epochs: 1
  advantage: gae
  group_size: null
  divide_by_deviation: true
  gamma: 1.0
  turn_gamma: 1.0
  lam: 0.95
  critic_lam: null
  prefix_rewards: null
  whiten_advantages: true
  loss: ppo
  clip: 0.2
  clip_high: null
  average_by: token
  mask_truncated: false
  resample_rounds: 0
  value_clip: 0.2
  value_coef: 0.1
  entropy_coef: 0.0
  scale_reward: false
  reward_clip: null
  cut_penalty: 0.0
  staleness: 1
  importance_cap: null
  kl:
    coef: 0.04
    term: null
    target: null
    horizon: 10000
    stop: null
    per_step: 0.2
mix:
  train: null
  coef: 0.5
  batch_size: 8
  max_length: 256
reward_errors:
  retries: 0
  score: null
  timeout_s: 1800.0
