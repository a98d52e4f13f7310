"""`repair`: the changes that may cure a model on a target, and the search among them."""
