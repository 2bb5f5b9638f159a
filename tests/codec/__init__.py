"""How the bytes of a tensor are encoded, in C and in numpy."""
