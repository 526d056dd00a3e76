defaults:
  - simhash

column: output
