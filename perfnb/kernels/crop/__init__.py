"""Crop, flip and normalise a batch of images."""
