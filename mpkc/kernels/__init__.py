"""The kinds of task. Each folder has their descriptions, their numpy reference and their CUDA headers.

Importing this package imports every folder, whose classes register themselves. So a new kind needs no line elsewhere.
"""

import pkgutil
from importlib import import_module

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    import_module(_module.name)
