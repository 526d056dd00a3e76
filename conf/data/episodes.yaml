# Rows that hold only a number, for an environment that makes up its own tasks.
train: sample:episodes.csv
