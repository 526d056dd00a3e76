# A few questions, each with a helpful and an unhelpful answer.
train: sample:preferences.jsonl
