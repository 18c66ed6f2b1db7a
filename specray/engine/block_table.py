"""One request's blocks."""

import hashlib
from array import array
from dataclasses import dataclass, field


@dataclass(slots=True)
class BlockTable:
    """In one paged group."""

    block_ids: list[int]
    num_dropped: int = 0  # leading entries whose blocks have left the window, and are freed
    num_sent: int = 0  # leading entries that the workers know

    @property
    def held(self) -> list[int]:
        return self.block_ids[self.num_dropped :]


@dataclass(slots=True, eq=False)
class RequestBlocks:
    """In all groups."""

    salt: str = ""  # requests with different salts never find each other's blocks
    seq_id: int = -1
    tables: dict[int, BlockTable] = field(default_factory=dict)  # by paged group
    state: int | None = None  # its block in the recurrent group
    num_slots: int = 0  # tokens that every table has room for
    digests: list[bytes] = field(default_factory=list)  # of its full blocks, as far as needed yet
    num_cached_blocks: int = 0  # leading blocks that are in the prefix cache
    snapshot_points: list[int] = field(default_factory=list)  # lengths still to come, rising

    def hash_blocks(self, token_ids: list[int], num_blocks: int, block_size: int) -> None:
        """A digest covers all tokens up to its block's end. A collision would leak another
        prompt's KV, hence SHA-256."""
        digests = self.digests
        for start in range(len(digests) * block_size, num_blocks * block_size, block_size):
            tokens = array("i", token_ids[start : start + block_size]).tobytes()
            # The first byte keeps a chosen salt from posing as another request's first blocks.
            before = b"d" + digests[-1] if digests else b"s" + self.salt.encode()
            digests.append(hashlib.sha256(before + tokens).digest())
