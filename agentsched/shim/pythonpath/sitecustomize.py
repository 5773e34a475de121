"""Makes this Python's commands ask agentsched for leases, then runs the sitecustomize that it shadows.

Every Python below a served program reads this file, so it keeps to the syntax of Python 2.7.
"""

import os
import sys

folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]

if sys.version_info[:2] >= (3, 9) and "_agentsched_shim" not in sys.modules:
    package = sys.modules["_agentsched_shim"] = type(sys)("_agentsched_shim")
    package.__path__ = [os.path.dirname(folder)]
    __import__("_agentsched_shim.import_hook").import_hook.install()

# Python 2 clears the globals of a module that nothing refers to.
this_module = sys.modules.pop("sitecustomize", None)
# If there is no other, `site` ignores the ImportError, as it does without us.
__import__("sitecustomize")
