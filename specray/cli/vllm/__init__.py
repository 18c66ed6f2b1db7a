"""Lets `specray serve` take the flags and the config files of `vllm serve`."""
