"""The program (.pte) that the device ran."""
