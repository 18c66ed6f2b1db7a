"""Ways to guess the next tokens. None can change the output, only how soon it comes."""
