import os
import tempfile
from unittest import mock

import pytest

from nvfp4_plugins.vendors import flashinfer, settings, transformer_engine

# FlashInfer makes its folders as it is imported.
os.environ.setdefault("FLASHINFER_WORKSPACE_BASE", tempfile.gettempdir())


@pytest.fixture(autouse=True)
def fresh_worker(monkeypatch):
    """A process that has set nothing up and checked nothing yet, and takes the CPU for its GPU."""
    monkeypatch.setattr(settings, "check_gpu", lambda device: None)
    for cached in (flashinfer.verify, transformer_engine.verify, transformer_engine.recipe):
        cached.cache_clear()
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def te(monkeypatch):
    import te_on_cpu

    te_on_cpu.install(monkeypatch)
    return te_on_cpu


@pytest.fixture
def kernels(monkeypatch):
    """What FlashInfer's Python takes for its compiled kernels."""
    import flashinfer_on_cpu

    return flashinfer_on_cpu.install(monkeypatch)
