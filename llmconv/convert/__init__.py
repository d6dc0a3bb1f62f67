"""Plans, rewrites, the writer, and the two targets."""
