"""Adapters for inference engines. Each imports its engine, so none is imported here."""
