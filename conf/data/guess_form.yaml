# Games of random guesses, from examples/agents.py.
train: sample:guess_form.jsonl
