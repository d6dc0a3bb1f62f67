"""One file for each model_type, named after it, that defines POLICY."""
