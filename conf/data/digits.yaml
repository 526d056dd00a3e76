# Noisy runs of increasing even numbers with their scores, from examples/digits.py.
train: sample:digits.jsonl
chat_template: false
