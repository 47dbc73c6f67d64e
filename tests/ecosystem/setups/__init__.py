"""Training code in the styles of public projects, each with the callback added as the manual says."""
