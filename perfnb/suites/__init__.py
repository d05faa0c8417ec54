"""The built-in benchmarks of `bench`."""
