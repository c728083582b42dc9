"""`parametrize.cached` for shells.

torch keys that cache by the original Module, so every shell would get the first one's weight.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn.utils import parametrize

CACHE = "_fpar_cache"
_VARIANTS = "_fpar_variants"


def caching_privately(kind: type, names: tuple[str, ...]) -> type:
    """A parametrized Module's class, but caching the tensors `names` in the instance's `CACHE`."""
    if _VARIANTS not in vars(kind):  # Kept on the class, so that the compiler sees one type.
        setattr(kind, _VARIANTS, {})
    variants = getattr(kind, _VARIANTS)
    if names not in variants:
        properties = {name: _property(name, getattr(kind, name)) for name in names}
        variants.setdefault(names, type(kind.__name__, kind.__bases__, vars(kind) | properties))
    return variants[names]


def _property(name: str, original: property) -> property:
    def get(self: Any) -> Tensor:
        if not parametrize._cache_enabled:
            return self.parametrizations[name]()
        cache = getattr(self, CACHE)
        if name not in cache:
            cache[name] = self.parametrizations[name]()
        return cache[name]

    return property(get, original.fset)
