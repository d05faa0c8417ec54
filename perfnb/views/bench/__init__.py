"""The results of `bench` and `tune`."""
