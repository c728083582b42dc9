"""A tree on its way into the lanes: sort its leaves, size its pieces, and deliver them."""

from fpar._trees.split.argument import Argument
from fpar._trees.split.delivery import Delivery
from fpar._trees.split.options import check_dims, plan_sizes

__all__ = ["Argument", "Delivery", "check_dims", "plan_sizes"]
