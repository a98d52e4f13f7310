"""The search for the layer at which a model goes wrong on a target."""
