# The library, the study and sweeps from conda-forge. In a checkout:
#
#   conda env create --file environment.yml
#   conda activate neuroprofile
#   pip install --no-deps --editable .
#
# The project is a step of its own because a pip section here cannot say --no-deps, and pip would then
# install PyPI's TensorFlow over conda-forge's. tf2onnx, which the tutorial needs, does not depend on TensorFlow.
name: neuroprofile
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pip
  - bqplot>=0.13
  - distributed>=2024.8
  - filelock>=3.13
  - h5py>=3.11
  - ipykernel>=6.29
  - ipywidgets>=8.1
  - jinja2>=3.1.6
  - jupyterlab>=4.2
  - keras>=3.15
  - latex2mathml>=3.77
  - matplotlib-base>=3.9
  - nbformat>=5.10
  - numba>=0.61.2
  - numpy>=2.2
  - onnx>=1.17
  - onnxruntime>=1.20
  - pandas>=2.2.3
  - papermill>=2.6
  - pillow>=11
  - platformdirs>=4
  - pooch>=1.8
  - pydantic>=2.8
  - pygments>=2.18
  - pyyaml>=6
  - regex>=2024.4.16
  - scikit-learn>=1.6
  - scipy>=1.15
  - seaborn-base>=0.13.2
  - tensorflow-cpu>=2.19
  - threadpoolctl>=3.1
  - tqdm>=4.66
  - pip:
      - tf2onnx>=1.17
