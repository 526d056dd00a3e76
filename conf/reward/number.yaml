kind: number
column: null
any_of: false
tolerance: null
partial: false
weight: 1.0
