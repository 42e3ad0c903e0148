import pytest
import torch

from fa_modules.functional import observers


@pytest.fixture(autouse=True)
def exact_and_seeded(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # TF32 convolutions would blur every comparison
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def calls():
    """Every eager call of our attention, on any backend, with its `.inputs` and `.request`."""
    seen = []
    with observers.observe(seen.append):
        yield seen
