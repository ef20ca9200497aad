"""The parts of the connector for vLLM."""
