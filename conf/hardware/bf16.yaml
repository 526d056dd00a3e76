accelerator: auto
precision: bf16-mixed
