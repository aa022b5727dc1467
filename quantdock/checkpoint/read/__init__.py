"""From a folder to its packed layers and its other tensors."""
