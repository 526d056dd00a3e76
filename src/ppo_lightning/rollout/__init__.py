"""From prompts to episodes, and from episodes to experience."""
