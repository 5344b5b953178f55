"""What --slice needs of the kernels: where their time goes, and short calls."""
