"""Token ids in, token ids out: the engines, the sampler that adds text to them, and chat clients."""
