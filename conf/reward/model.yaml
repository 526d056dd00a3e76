kind: model
name: null
label: null
weight: 1.0
