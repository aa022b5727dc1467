"""Training a packed model to predict as its original does. Its format and size stay as they are."""
