"""The steps in order: plan, write, validate, publish."""
