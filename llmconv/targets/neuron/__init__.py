"""transformers-neuronx: its classes, an emulator of them, and a driver for the library itself."""
