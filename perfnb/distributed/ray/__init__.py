"""Training and image loading on a Ray cluster."""
