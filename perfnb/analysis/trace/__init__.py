"""The analysis of a torch.profiler trace, imported or taken live. It starts in `summarize.py`."""
