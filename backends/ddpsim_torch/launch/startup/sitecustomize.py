"""Python imports this as it starts. Its folder is on the PYTHONPATH of a script under `tune` or `run`, and so of every
Python process that the script starts. It then hands over to the `sitecustomize` that it hides, if there is one.
"""

import contextlib
import importlib
import os
import sys

sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
with contextlib.suppress(ImportError):  # the script started a Python that does not have ddpsim
    importlib.import_module("ddpsim_torch.launch.script_family").join()

_this = sys.modules.pop(__name__)
try:
    with contextlib.suppress(ImportError):
        importlib.import_module(__name__)
finally:
    sys.modules.setdefault(__name__, _this)
