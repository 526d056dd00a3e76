kind: number
column: null
tolerance: 0.0001
partial: false
weight: 1.0
