"""Every use of a private part of torch, each with its reason.

`patches` has the changes that fpar makes to torch. `checks` verifies, before the first map, that
the private parts still behave as fpar expects.
"""

from fpar._torch.compatibility import reporting_changes

# Many private names are bound on import. If one is gone, say what that means and what to do.
with reporting_changes():
    from fpar._torch.checks.names import check_names_exist
    from fpar._torch.patches import setup  # noqa: F401

    check_names_exist()
