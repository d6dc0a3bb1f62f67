"""What executes an artifact from its files alone: the emulators and the real runtimes."""
