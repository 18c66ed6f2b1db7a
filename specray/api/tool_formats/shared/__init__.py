"""What several formats share: calls in JSON, arguments in tags, and schemas as grammars."""
