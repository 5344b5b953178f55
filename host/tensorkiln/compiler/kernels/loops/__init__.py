"""The TIR loops around routines, which all families share."""
