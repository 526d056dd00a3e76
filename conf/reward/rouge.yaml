kind: rouge
column: null
any_of: false
variants:
- rougeL
measure: f1
stem: false
weight: 1.0
