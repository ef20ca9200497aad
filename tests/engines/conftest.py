import contextlib
import logging

import pytest


@pytest.fixture
def instance(monkeypatch, tmp_path, caplog):
    """Makes Instances of vLLM's scheduler, and closes them."""
    from vllm_instance import Instance, write_models

    monkeypatch.chdir(write_models(tmp_path))
    monkeypatch.setenv("TENSORFERRY_RUN_DIR", str(tmp_path / "run"))
    monkeypatch.setattr(logging.getLogger("vllm.tensorferry"), "handlers", [caplog.handler])
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(
            contextlib.closing(Instance(*arguments, **options))
        )
