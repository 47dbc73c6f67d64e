"""Who plays: this process, local workers or Ray actors. A worker gets a copy of the policy, or only steps envs."""
