"""A tiny configuration of each current architecture: transformers' own defaults, with every size made small."""

import transformers as hf

SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "intermediate_size": 48,
    "max_position_embeddings": 160,
    "sliding_window": 8,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "initializer_range": 0.15,
}
"""Each is set in the configurations that have it."""

LATENT = {"kv_lora_rank": 8, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
LATENT |= {"num_key_value_heads": 2, "head_dim": 8}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
DELTA_NET |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
LOCAL_THEN_GLOBAL = {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA_4 = LOCAL_THEN_GLOBAL | {"hidden_size_per_layer_input": 8, "global_head_dim": 32, "pad_token_id": 1}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}

TEXT = {
    "apertus": {},
    "bamba": MAMBA_2 | {"attn_layer_indices": [1]},
    "cohere": {},
    "cohere2": LOCAL_THEN_GLOBAL,
    "deepseek_v3": LATENT,
    "ernie4_5": {},
    "exaone4": LOCAL_THEN_GLOBAL,
    "falcon": {"head_dim": None},
    "falcon_h1": MAMBA_2 | {"mamba_d_ssm": 64},
    "falcon_mamba": {"state_size": 4, "intermediate_size": None},
    "gemma": {},
    "gemma3_text": LOCAL_THEN_GLOBAL,
    "gemma4_text": GEMMA_4,
    "glm4": {},
    "glm4_moe": {},
    "gpt_bigcode": {"num_key_value_heads": None},
    "gpt_neox": {},
    "gpt_oss": LOCAL_THEN_GLOBAL,
    "gptj": {"rotary_dim": 8},
    "granitemoe": {},
    "granitemoehybrid": MAMBA_2 | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 16},
    "hunyuan_v1_dense": {},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"], "pad_token_id": 1},
    "llama4_text": {"intermediate_size_mlp": 48, "attention_chunk_size": 8},
    "mamba2": {"state_size": 4, "num_heads": 4, "n_groups": 1, "chunk_size": 8},
    "ministral3": {},
    "mistral": {},
    "mixtral": {},
    "nemotron": {},
    "olmo3": LOCAL_THEN_GLOBAL,
    "olmoe": {},
    "phi3": {"original_max_position_embeddings": 24, "rope_parameters": LONGROPE},
    "qwen2": {},
    "qwen2_moe": {},
    "qwen3_5_text": DELTA_NET,
    "qwen3_moe": {},
    "qwen3_next": DELTA_NET,
    "seed_oss": {},
    "stablelm": {},
    "starcoder2": {},
}
"""By model type, what it needs beyond `SIZES`. None leaves a size to the configuration, which derives it."""

TOWER = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
PICTURES = TOWER | {"image_size": 16, "patch_size": 4}
MULTIMODAL = {
    "gemma3_multimodal": ("gemma3_text", {"vision_config": PICTURES, "mm_tokens_per_image": 4}),
    "gemma4_multimodal": (
        "gemma4_text",
        {
            "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
            "audio_config": TOWER | {"output_proj_dims": 16},
        },
    ),
    "llama4_multimodal": (
        "llama4_text",
        {"vision_config": PICTURES | {"vision_output_dim": 16, "projector_input_dim": 16}},
    ),
    "mistral3_multimodal": ("mistral", {"vision_config": PICTURES | {"model_type": "pixtral", "head_dim": 8}}),
    "qwen3_5_multimodal": (
        "qwen3_5_text",
        {"vision_config": TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 32}},
    ),
}
"""For each, the model type of its language model, and its towers."""


def tiny_config(model_type, **options):
    if model_type in MULTIMODAL:
        text_type, towers = MULTIMODAL[model_type]
        text = tiny_config(text_type, **options).to_dict()
        return hf.AutoConfig.for_model(model_type.removesuffix("_multimodal"), text_config=text, **towers)
    usual = hf.AutoConfig.for_model(model_type)
    sizes = {name: size for name, size in SIZES.items() if name in dir(usual) or name in usual.attribute_map} | TEXT[
        model_type
    ]
    if hasattr(usual, "vocab_size_per_layer_input"):
        sizes["vocab_size_per_layer_input"] = options["vocab_size"]
    given = {name: value for name, value in options.items() if not (value is None and name in sizes)}
    return hf.AutoConfig.for_model(model_type, **{k: v for k, v in sizes.items() if v is not None} | given)
