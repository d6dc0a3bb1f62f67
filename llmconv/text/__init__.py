"""The text side of a model: carries its tokenizer into an artifact, renders its templates, and compares both."""
