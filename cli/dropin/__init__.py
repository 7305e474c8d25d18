"""The commands that take the arguments of ncnn's own tools."""
