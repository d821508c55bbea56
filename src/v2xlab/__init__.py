"""Reinforcement learning and simulation for resource allocation in cellular V2X networks.

The exports are listed in `__init__.pyi`. They load on first use, so that the command line starts
without importing JAX.
"""

import lazy_loader

from v2xlab.core import forking  # noqa: F401 (its hook must precede any fork)
from v2xlab.envs.wrappers.registration import register_with_gymnasium

__getattr__, __dir__, _exports = lazy_loader.attach_stub(__name__, __file__)
# `import *` must work without the extras.
__all__ = [name for name in _exports if not name.endswith("_env")]

register_with_gymnasium()
