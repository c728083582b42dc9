"""Make `parametrize.cached` work for replicas.

torch keys that cache by the original Module, so every replica would get the weight that the first
one computed. A replica therefore gets a class that keeps the cache in the instance.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn.utils import parametrize

CACHE = "_fpar_cache"  # The attribute in which a replica keeps its cache.
_VARIANTS = "_fpar_variants"


def with_private_cache(cls: type, names: tuple[str, ...]) -> type:
    """Return a variant of a parametrized Module's class that caches the tensors `names` itself."""
    # The variants are kept on the class, so that the compiler sees the same type in every call.
    if _VARIANTS not in vars(cls):
        setattr(cls, _VARIANTS, {})
    variants = getattr(cls, _VARIANTS)
    if names not in variants:
        properties = {name: _property(name, getattr(cls, name)) for name in names}
        variants.setdefault(names, type(cls.__name__, cls.__bases__, vars(cls) | properties))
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
