"""Building one of TGI's models from a packed checkpoint."""
