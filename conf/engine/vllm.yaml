kind: vllm
url: null
weights_dir: null
key_variable: VLLM_API_KEY
concurrency: 256
timeout: 900.0
retries: 16
