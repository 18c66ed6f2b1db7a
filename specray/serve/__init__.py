"""specray on Ray Serve. A Serve config names `specray.serve:build_app`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specray.serve.app import build_app

__all__ = ["build_app"]


def __getattr__(name: str) -> Any:
    # Not imported up front: Ray reads its environment on import, and local.py sets that first.
    if name != "build_app":
        raise AttributeError(f"module 'specray.serve' has no attribute {name!r}")
    from specray.serve.app import build_app

    return build_app
