"""The runs that we make ourselves on a target: in memory, and saved in a folder."""
