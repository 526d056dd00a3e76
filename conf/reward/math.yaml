kind: math
column: null
any_of: false
weight: 1.0
