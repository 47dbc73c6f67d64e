"""The private copy that every evaluation and every trial call plays, so that the user's objects are never written.

`Reach` says which part of them the code names. `SealedCopier` copies that, and borrows the weights. `Contents` walks
the result, so that a `Journal` can tell what a call has changed, and put it back for the next trial.
"""
