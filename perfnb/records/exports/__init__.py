"""A run in the formats of other tools."""

KINDS = ("tensorboard", "trace", "html", "csv", "parquet")
