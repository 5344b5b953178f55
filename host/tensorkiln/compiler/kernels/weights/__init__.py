"""How parameters are laid out in flash, and read back."""
