kind: digits
direction: increasing
multiple_of: 2
sign: any
min_length: 5
weight: 1.0
