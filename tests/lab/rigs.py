"""What a tier does on a machine that cannot run its rig."""

import os

import pytest


def unavailable(reason):
    """Skips, saying why and how to get the rig. CI must run every tier, so there it fails."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)
