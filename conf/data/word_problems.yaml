# Arithmetic word problems, each with an answer that ends in its result.
train: sample:word_problems.jsonl
chat_template: true
template: |-
  {{ question }}
  Work it out step by step, and end with the result as a number.
