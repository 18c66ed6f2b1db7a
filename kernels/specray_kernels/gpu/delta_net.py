from specray_kernels.reference.delta_net import commit, forward

__all__ = ["commit", "forward"]
