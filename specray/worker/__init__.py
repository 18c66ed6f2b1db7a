"""What runs on a device: a rank of the target, or a draft model."""
