"""What each kind of object shows, and how it answers clicks. No page needs Jupyter."""

import importlib
import pkgutil

# Each page registers itself with `open_page`.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
