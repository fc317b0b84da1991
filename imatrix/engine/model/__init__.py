"""Loading a model, placing it on devices, and running text through it."""
