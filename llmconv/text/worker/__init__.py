"""Runs in a child process, under any transformers from 4.43 on. It imports nothing of llmconv, and no torch."""
