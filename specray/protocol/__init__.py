"""What processes say to each other: immutable plain data. It imports nothing else of specray."""
