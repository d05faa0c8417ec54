"""`perfnb.images`: batches from image files and shards."""
