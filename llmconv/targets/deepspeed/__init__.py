"""DeepSpeed inference: its file layout, an emulator of its kernels, and a driver for the kernels themselves."""
