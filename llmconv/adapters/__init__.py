"""PEFT's LoRA adapters: their settings, their place in a base model, and the merge."""
