"""Files in, plain records out. Wire formats stop here."""
