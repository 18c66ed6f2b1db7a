"""The wire formats. Each turns its requests into a Query, and Completions into its replies."""
