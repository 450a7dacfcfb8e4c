"""What the tests of the adapter for transformers share. Importing it skips them if that is not installed."""

import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
integration = pytest.importorskip("ferrogemm.transformers")


def error(found, expected):
    """A token near a tie may choose other experts, so it is the median over the tokens."""
    return ((found.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()
