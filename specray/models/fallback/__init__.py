"""Decoders of no native family: transformers' own module, with the paged attention plugged in.

The module sees a pass of T tokens as T sequences of one token each, so only attention can carry
information between tokens, and none can leak between requests. A model that needs more than that
is refused: by `spec` from its config, or else by `check` once its weights are there.

Importing a module of this package imports transformers, which a native family's worker must not.
"""
