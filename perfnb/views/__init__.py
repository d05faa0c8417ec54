"""Ways to look at a record. A view never measures."""
