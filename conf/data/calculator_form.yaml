# Sums in symbols, some of them with a call of the calculator, from examples/agents.py.
train: sample:calculator_form.jsonl
