# Other sums, with the answer for the reward to check.
train: sample:arithmetic_problems.jsonl
chat_template: false
