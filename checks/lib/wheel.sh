# shellcheck shell=bash

# Builds the wheel into target/wheels/, and installs it for $torch_python with the tools that check it.
# Source it from the repository's root.
. checks/lib/torch.sh
pip=("$torch_python" -m pip install --quiet --disable-pip-version-check --root-user-action ignore)
"${pip[@]}" --requirement checks/python/requirements.txt
rm -rf target/wheels
target/torch/bin/maturin build --quiet --release --manifest-path bindings/python/Cargo.toml \
    --interpreter "$torch_python" --target-dir target --out target/wheels
"${pip[@]}" --force-reinstall --no-deps target/wheels/*.whl
