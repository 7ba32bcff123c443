"""Builds beforehand the modules that FlashInfer and SGLang would compile at start-up."""
