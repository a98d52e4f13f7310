"""From a prompt to the runs of a language model: an encoder's if it has one, a prefill, and decode steps."""
