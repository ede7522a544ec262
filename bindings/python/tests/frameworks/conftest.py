"""Turns off what the frameworks would send over the network. This runs before any of them is imported."""

import os
import sys
from types import ModuleType

import pytest

# Importing DeepCTR-Torch starts a thread that asks PyPI for the latest version, and no setting stops
# it. That check is all that this module of theirs has, so it is replaced before it can be imported.
without_the_check = ModuleType("deepctr_torch.utils")
without_the_check.check_version = lambda version: None
sys.modules[without_the_check.__name__] = without_the_check

# Accelerate imports the client of Hugging Face's hub, and RecBole can log to Weights & Biases.
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_UPDATE_CHECK="1",
    WANDB_MODE="disabled",
)

pytest.register_assert_rewrite("comparing")


@pytest.fixture(autouse=True)
def in_a_temporary_folder(tmp_path, monkeypatch):
    """The frameworks write their logs and checkpoints under the working directory."""
    monkeypatch.chdir(tmp_path)
