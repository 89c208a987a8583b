# From the checkout: micromamba create -f environment.yml (or conda env create -f environment.yml)
name: cotlab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - pycosat  # ReasoningGym needs it, and pip would need a C compiler to build it
  - pip:
      - --constraint requirements.lock
      - --editable .[dev]
