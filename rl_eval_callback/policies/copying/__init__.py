"""The private copy that every evaluation and every trial call plays, so that the user's objects are never written.

`Reach` says which part of them the code names. `SealedCopier` copies that, borrows the weights, and leaves stand-ins
for the rest. The few things that cannot be copied are called "live": the copy shares them with the user, and `scope`
finds them. `Contents` walks the result, so that a `Journal` can tell what a call has changed, and put it back.
"""
