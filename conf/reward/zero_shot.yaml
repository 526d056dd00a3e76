kind: zero_shot
name: facebook/bart-large-mnli
label: null
label_column: null
output: null
reads: both
labels: []
hypothesis: This text is about {}.
quantization: null
trust_remote_code: false
weight: 1.0
