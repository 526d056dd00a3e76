kind: python
factory: null
tools: []
max_turns: 8
max_tokens: null
max_observation_tokens: 1024
concurrency: null
