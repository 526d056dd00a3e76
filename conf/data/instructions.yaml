# A few instructions with their answers.
train: sample:instructions.jsonl
