"""Gathers the evidence for findings while a loop runs, for `train` and `profile` alike."""
