"""`specray advise`: what speculation would gain on a sample of real prompts."""
