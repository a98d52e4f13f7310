"""Files to plain records, and back. Wire formats stop here."""
