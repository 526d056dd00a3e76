kind: regex
pattern: null
weight: 1.0
