"""`specray train-head`: Medusa heads, fitted to a target's own answers."""
