# Health questions with their answers.
train: sample:medical.csv
chat_template: false
template: |
  Answer the health question below.

  ### Instruction:
  {{ question }}

  ### Response:
