"""The report of one finished run."""
