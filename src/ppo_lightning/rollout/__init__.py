"""The sampler, and the way from prompts to experience."""
