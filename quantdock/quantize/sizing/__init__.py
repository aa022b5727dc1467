"""Which width each matrix gets."""
