"""What a policy or a normalizer has learned beside its weights: the data that it reads and no state dict holds.

`places` finds where such data can be, and `finding` reads it. `capturing` stores it, and `restoring` puts it back.
Every way of opening a checkpoint goes through these. `resume_rules` says what is different for a resume.
`given` compares what is read and not stored.
"""
