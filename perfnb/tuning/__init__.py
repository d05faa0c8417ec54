"""`tune`: what to try, how one trial is measured, and the search within a budget."""
