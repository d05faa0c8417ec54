"""Resized crop, flip and normalise of one decoded image, for `perfnb.images`."""
