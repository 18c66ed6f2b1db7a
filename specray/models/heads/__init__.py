"""Heads draft from the target's own hidden states, inside its ranks."""

from collections.abc import Callable
from typing import Any

from specray.models.decoder import Decoder
from specray.models.heads.eagle import Eagle
from specray.models.heads.head import Head
from specray.models.heads.medusa import Medusa
from specray.models.heads.mtp import Mtp
from specray.models.loader import ShardLoader
from specray.models.spec import EagleSpec, HeadSpec, MedusaSpec, MtpSpec

HEADS: dict[type[HeadSpec], Callable[[Any, ShardLoader, Decoder], Head]] = {
    MedusaSpec: Medusa,
    EagleSpec: Eagle,
    MtpSpec: Mtp,
}
