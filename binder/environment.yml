# Binder has 1 to 2 GB of memory, so torch is the CPU build. postBuild installs the rest.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  - pytorch-cpu>=2.7,<3
