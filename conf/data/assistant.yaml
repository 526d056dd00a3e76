# Requests and replies, with model-labelled scores from 0 to 5.
train: sample:assistant.json
