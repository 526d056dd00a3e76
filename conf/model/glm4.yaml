name: zai-org/glm-4-9b-chat-hf
dtype: bfloat16
