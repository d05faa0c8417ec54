"""Observes the user's own loop: hooks fill a journal, and a reader finds the steps in it."""
