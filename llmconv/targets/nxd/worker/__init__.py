"""Runs in the environment of NxD Inference, and so imports nothing from llmconv."""
