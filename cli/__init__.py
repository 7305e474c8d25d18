"""The commands. They parse arguments, call quant or runtime, and print."""
