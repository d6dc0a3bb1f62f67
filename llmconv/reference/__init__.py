"""transformers' own model of the source, run one layer at a time. It knows no policy, converter or emulator."""
