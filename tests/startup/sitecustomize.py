"""What Python runs first in each interpreter that the tests start, since this folder is on their path.

Searching for garbage among the objects of torch and Lightning, as they are imported and again at the exit, would take
a third of a short program's time.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
