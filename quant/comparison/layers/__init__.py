"""Each int8 layer's share of the error."""
