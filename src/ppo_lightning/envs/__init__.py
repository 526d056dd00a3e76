"""Who answers the policy's turns: environments, tools and simulated users. They know text, and no tokens."""
