"""Being written."""

from specray.models.family import Family

FAMILIES: tuple[Family, ...] = ()
