"""The manifest, staging, stores and report files. Nothing here imports torch."""
