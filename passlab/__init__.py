"""Write graph optimization passes for ONNX models, check them, run the result and compare speeds.

Importing passlab loads the graph and the pass framework. All else is imported on first use.
"""

import importlib
import os
import sys

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# The command parses its arguments first, so that `passlab --help` does not wait for onnx.
if os.path.basename(sys.argv[0] if sys.argv else "") not in ("passlab", "passlab.exe", "-m"):
    importlib.import_module("passlab.rewrite.manager")
