"""An outline of NxD Inference, for tests."""
