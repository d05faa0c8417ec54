"""One grammar for the magic and the shell: from text to keyword arguments."""
