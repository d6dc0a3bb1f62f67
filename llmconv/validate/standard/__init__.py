"""The check of a standard folder, with transformers on both sides. It needs no policy and no emulator."""
