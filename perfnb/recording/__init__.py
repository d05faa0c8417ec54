"""The recorder, its clocks and its metric log. Only this package writes a live run's record."""
