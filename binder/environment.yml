# Binder reads this before the repository is there, so postBuild installs the package.
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pytorch-cpu
  - pip
