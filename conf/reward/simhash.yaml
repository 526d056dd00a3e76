kind: simhash
column: null
weight: 1.0
