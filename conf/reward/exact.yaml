kind: exact
column: null
any_of: false
ignore_case: true
weight: 1.0
