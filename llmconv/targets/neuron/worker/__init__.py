"""What runs in the Neuron environment: Python 3.9, with torch, numpy, safetensors and the Neuron packages alone."""
