"""What is known of graphs of ATen operators, whichever file or program they were read from. It needs no torch."""
