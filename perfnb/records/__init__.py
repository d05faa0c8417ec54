"""What a run is, and how it is stored. Nothing here loads torch."""
