"""Files in, a Recording out. Wire formats stop here."""
