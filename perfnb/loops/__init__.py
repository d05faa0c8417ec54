"""Follows a loop that perfnb did not write: hooks fill a journal, and a reader finds steps."""
