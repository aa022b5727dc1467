"""A folder's bytes and tensors, whatever their format."""
