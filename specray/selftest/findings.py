"""What the self-test finds. Plain data, which its processes send to the command."""

from typing import NamedTuple

from specray.protocol.checks import Check


class Place(NamedTuple):
    model: str
    devices: str  # such as cuda:1, or 4 ranks


class Checked(NamedTuple):
    place: Place
    check: Check


class Timed(NamedTuple):
    """Steps of one request."""

    place: Place
    floor_s: float  # to read the weights that a token needs
    plain_s: float
    verify_s: float  # of five tokens


class Skipped(NamedTuple):
    place: Place
    reason: str


Finding = Checked | Timed | Skipped
