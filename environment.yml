# A CPU environment. With a GPU, use ./run, which installs the CUDA build of torch.
name: nbmem
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pytorch-cpu
  - pip
  - pip:
      - --editable .[notebooks] # Every other version comes from pyproject.toml.
