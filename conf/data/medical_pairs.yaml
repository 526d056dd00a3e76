# The same with a column from ppo-generate, which is the worse side of each pair.
defaults:
  - medical

train: sample:medical_pairs.csv
columns:
  chosen: answer
  rejected: generated
