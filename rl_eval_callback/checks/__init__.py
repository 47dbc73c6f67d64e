"""Checks that run the user's code and look. Each file answers one question; `docs/checks.md` lists them."""
