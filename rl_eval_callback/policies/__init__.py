"""Copy a policy, find out how to call it, and read its output.

`trying` does that on the first observations of each evaluation, in three steps:

1. Copy. `copying` makes a private copy of what the policy's code names, so that the user's objects are never written.
2. Try. Trial calls find the call that works (`choosing`), the statistics to hold still (`freezing`), any `memory`, and
   the `reset()` methods that blank it (`resetting`). A `journal` rewinds the copy between them.
3. Conclude. The result is a frozen `Plan`, which the loop plays, and `Evidence`, which the checks judge.

A function named `probe_*` makes trial calls, and so changes the copy until its journal is rewound.
"""
