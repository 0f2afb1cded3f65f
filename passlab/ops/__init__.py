"""What is known about each operator: its shape rule, its array code and how it uses memory."""

import importlib
import pkgutil

from passlab.ops.base import PRIVATE, Kind, Operator, bind, lookup
from passlab.ops.facts import Fact

__all__ = ["PRIVATE", "Fact", "Kind", "Operator", "bind", "lookup"]

# Defining an operator registers it, so a new file needs no mention anywhere else.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
