"""`bench ingest`: image loaders side by side, over sizes of file and of epoch."""
