from specray_kernels.reference.attention import select_keys

__all__ = ["select_keys"]
