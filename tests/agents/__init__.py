"""Real coding agents, against a scripted model behind the gateway."""
