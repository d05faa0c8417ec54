# Binder has 1 to 2 GB of memory, so torch is the CPU build.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu>=2.6,<3
