kind: length
unit: words
target: null
weight: 1.0
