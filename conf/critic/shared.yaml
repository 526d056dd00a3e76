kind: shared
lr: 0.03
warmup_steps: 0
