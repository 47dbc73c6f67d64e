"""Each episode's own noise, for a policy that samples.

While the policy acts, torch's random functions are served from a stream that follows from each row's episode seed and
step alone. So an episode is the same in any row, in any batch and in any process.

| File | Job |
|---|---|
| `streams` | Uniform numbers for each row, by hashing |
| `draws` | Each of torch's random functions, from those numbers |
| `serving` | Puts the draws in place of torch's own |
| `learning` | Tries whether a policy's draws have a row axis, and where |
"""
