"""Runs of several processes: ranks under torchrun, and Ray."""
