# Questions in words, from examples/agents.py. sample:calculator_held_out.jsonl has others.
train: sample:calculator_problems.jsonl
val_size: 0
