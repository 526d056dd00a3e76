"""PPO's maths, as pure functions of tensors. Imports only torch."""
