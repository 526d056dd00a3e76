# Give each term a name, a kind and its keys: docs/rewards.md has an example.
kind: sum
terms: {}
baseline: 0.0
empty_score: null
