name: vicgalle/gpt2-open-instruct-v1
