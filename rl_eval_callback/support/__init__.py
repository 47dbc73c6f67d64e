"""Small tools that every other part uses: arrays in trees, random generators, and ways to look at foreign objects."""
