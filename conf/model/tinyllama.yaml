name: TinyLlama/TinyLlama-1.1B-Chat-v1.0
