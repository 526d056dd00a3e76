# Word problems with large numbers, from examples/agents.py.
train: sample:calculator_problems.jsonl
