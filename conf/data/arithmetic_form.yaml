# Sums with their answers, of which 3 in 10 show the working.
train: sample:arithmetic_form.jsonl
chat_template: false
