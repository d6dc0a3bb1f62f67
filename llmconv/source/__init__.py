"""Find, index and lazily read a checkpoint."""
