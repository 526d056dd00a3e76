# Chinese instructions with their answers.
train: sample:reference_answers.json
