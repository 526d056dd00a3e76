# The even numbers from 0 to 300.
train: sample:even_numbers.txt
chat_template: false
val_size: 30
