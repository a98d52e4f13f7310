"""How a language model generates: each run's speed, and how far its next token is from the reference's."""
