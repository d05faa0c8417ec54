"""Views that update while a job runs."""
