"""On PYTHONPATH, this stops and records any attempt to reach or look up another machine."""

import gc
import ipaddress
import os
import sys
from pathlib import Path


def _is_local(host):
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host in ("localhost", "")


def _audit(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname") and arguments[0]:
        host = os.fsdecode(arguments[0])
    else:
        return
    if not _is_local(host):
        with Path(os.environ["OUTBOUND_LOG"]).open("a") as log:
            print(event, host, sys.argv[0], file=log)
        raise PermissionError(f"the tests allow no traffic to {host}")


sys.addaudithook(_audit)
# As in conftest.py, for quicker imports. A benchmark must see the collector that users have.
if "PYTEST_VERSION" in os.environ:
    gc.set_threshold(100_000)

if "FORK_SERVER" in os.environ:  # the forks inherit the hook from their server
    import fork_server

    fork_server.hand_over()
