"""Where batches come from, and how they reach the model."""
