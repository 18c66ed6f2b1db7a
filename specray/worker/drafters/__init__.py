"""Whatever drafts on a device: a head in the target's ranks, or a draft model on an actor."""
