kind: lora
r: null
alpha: null
target_modules: null
layers: null
