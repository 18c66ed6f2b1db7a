"""What the Gateway, which writes grammars, and the ranks, which follow them, agree on.

Where a grammar leaves no choice, llguidance allows only the tokenizer's own spelling of that forced
text. To find it, it tokenizes all the rest of the text for every mask, at about 0.5 ms a kilobyte.
"""

MAX_FORCED_BYTES = 2048
# With this first line, a grammar allows any spelling, and its masks cost the same at any length.
NO_FORCING = '%llguidance {"no_forcing": true}\n'
