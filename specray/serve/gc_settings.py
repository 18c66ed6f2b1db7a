import gc

_YOUNG_THRESHOLD = 20_000  # above what a large step allocates; Python's own is 700


def keep_collections_out_of_steps() -> None:
    """Call this once a process has loaded all that it keeps.

    A full collection that walks through torch's objects takes as long as dozens of steps.
    """
    gc.freeze()
    gc.set_threshold(_YOUNG_THRESHOLD)
