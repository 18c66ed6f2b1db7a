"""`specray bench`: servers and settings side by side, under a set load."""
