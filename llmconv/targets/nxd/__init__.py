"""NxD Inference: one presharded safetensors file for each rank."""
