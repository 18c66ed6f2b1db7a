"""`specray selftest`: is this machine's result right, and how near to its floor is a step?"""
