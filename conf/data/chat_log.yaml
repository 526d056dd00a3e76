# A made-up chat, a message a row. The model plays `me`.
train: sample:chat_log.csv
roles:
  user: friend
  assistant: me
