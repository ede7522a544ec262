# shellcheck shell=bash

# Installs PyTorch and FBGEMM under target/, unless they are there, and sets $torch_python to their
# Python. Source it from the repository's root. It needs micromamba: PyPI's PyTorch brings gigabytes
# of CUDA with it.
torch_python=$PWD/target/torch/bin/python
if [ ! -e target/torch/installed ]; then
    micromamba create --quiet --yes --prefix "$PWD/target/torch" --channel conda-forge \
        python=3.13 pytorch-cpu=2.14.1 numpy pip >/dev/null
    "$torch_python" -m pip install --quiet --disable-pip-version-check --root-user-action ignore fbgemm-gpu-cpu==1.9.0
    touch target/torch/installed
fi
