from typing import Annotated

import typer


def drain(
    timeout_s: Annotated[float, typer.Option(min=1, help="The longest wait.")] = 300,
    node: Annotated[str | None, typer.Option(help="A node's id. Default: this one.")] = None,
    ray_address: Annotated[str, typer.Option(help="The cluster's address.")] = "auto",
) -> None:
    """Before a cluster's node is stopped: send it no more requests, and wait for those it has."""
    from specray.serve.drain import drain_node

    drain_node(ray_address, node, timeout_s)
