"""Convert causal language models for AWS Neuron and DeepSpeed."""
