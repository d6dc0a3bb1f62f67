"""A standard folder, which transformers and the servers that follow its layout read."""
