"""The comparison of runs, and the picker that chooses them."""
