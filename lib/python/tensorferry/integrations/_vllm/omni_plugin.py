"""vLLM loads this in every process. Some of vLLM-Omni's load no plugins of their own."""

import importlib
import sys


def register() -> None:
    # Importing vLLM-Omni would change a plain vLLM.
    if "vllm_omni" in sys.modules:
        importlib.import_module("tensorferry.integrations.vllm_omni").register()
