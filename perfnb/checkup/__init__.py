"""The checks that `doctor` runs in a process of its own."""
