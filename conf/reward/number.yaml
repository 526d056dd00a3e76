kind: number
column: null
tolerance: null
partial: false
weight: 1.0
