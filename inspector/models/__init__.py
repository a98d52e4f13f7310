"""A model of any framework, as `locate` and `capture` need it, and how it is run on a target."""
