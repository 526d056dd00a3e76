kind: lora
r: null
alpha: null
target_modules: null
experts: null
layers: null
