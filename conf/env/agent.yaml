kind: agent
agent: null
command: []
cwd: null
max_turns: 32
max_tokens: null
concurrency: null
