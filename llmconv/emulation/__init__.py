"""What the emulators share: rounding, attention, reading an artifact's files, and running a whole model."""
