"""Checks that the private parts of torch still behave as fpar expects. The first map runs them.

Where a change could give a wrong answer, a check runs a tiny example and looks at the result. Where
a change could only raise, it is enough that the name exists. Code that has a harmless fallback
(`lookups`, `native`, `profiler`, `patches.shared_compiles` and `patches.card_limits`) needs none.

The checks must go unnoticed, so none of them may do any of the following:

- Import the compiler, which takes a second.
- Change process-wide state, such as a default generator or the forward-mode level.
- Use an accelerator or run a backward pass. On a machine with an accelerator, either one would stop
  a child that is forked later from doing the same.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

from fpar._torch.checks import autograd, checkpoints, generators, modes, modules, names, tensors
from fpar._torch.compatibility import CheckFailed

Check = Callable[[], None]

BEFORE_PATCHING: Sequence[Check] = (
    names.check_patched_names_are_used,
    tensors.check_versions,
    tensors.check_shared_memory,
    tensors.check_pytree_registry,
    modules.check_module_internals,
    modules.check_aliases,
    autograd.check_link,
    autograd.check_hooks,
    autograd.check_engine_signature,
    modes.check_transforms,
    modes.check_settings,
    modes.check_context,
    checkpoints.check_hooks_lead_to_frame,
    checkpoints.check_recomputation,
    checkpoints.check_reentrant,
)
AFTER_PATCHING: Sequence[Check] = (
    generators.check_state_functions,
    generators.check_draws,
    generators.check_checkpoints_replay,
)


def run(checks: Sequence[Check]) -> None:
    """Run the checks, and raise `CheckFailed` for the first one that fails.

    They run in a new thread. torch's modes are thread-local, so the caller's modes (grad mode,
    autocast, transforms, checkpoints and so on) neither affect the checks nor record them.
    """
    failures: list[tuple[Check, Exception]] = []

    def run_all() -> None:
        for check in checks:
            try:
                check()
            except Exception as error:
                failures.append((check, error))
                return

    thread = threading.Thread(target=run_all, name="fpar-checks")
    try:
        thread.start()
    except RuntimeError:  # No thread can be started, as in an `atexit` handler on Python 3.12.
        run_all()
    else:
        thread.join()
    for check, error in failures:
        raise CheckFailed(f"{check.__name__}: {error}") from error
