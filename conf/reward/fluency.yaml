kind: fluency
name: distilbert/distilgpt2
offset: 4.0
quantization: null
trust_remote_code: false
weight: 1.0
