"""The public functions: they wire a job to the store and to a view."""
