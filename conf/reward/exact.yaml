kind: exact
column: null
ignore_case: true
weight: 1.0
