"""The ETRecord: the model's graph and weights, as the export saw them."""
