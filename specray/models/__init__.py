"""From a published checkpoint to one rank's shard of a decoder."""
