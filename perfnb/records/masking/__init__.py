"""The one place where secrets are masked.

`text` finds them in prose, `source` in Python, and `fields` applies both to all of a run's text.
Masking twice gives the same result as masking once.
"""
