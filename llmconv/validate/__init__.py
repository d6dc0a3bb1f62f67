"""The comparison of an artifact with its source."""
