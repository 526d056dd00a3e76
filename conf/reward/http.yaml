kind: http
url: null
column: null
key_variable: null
timeout: 180.0
retries: 5
weight: 1.0
