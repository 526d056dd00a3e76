kind: sentiment
name: distilbert/distilbert-base-uncased-finetuned-sst-2-english
label: null
weight: 1.0
