"""Agents that reach the policy through an OpenAI-compatible endpoint."""
