kind: rouge
column: null
variants:
- rougeL
measure: f1
stem: false
weight: 1.0
