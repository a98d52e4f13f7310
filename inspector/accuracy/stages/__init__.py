"""The links from a model to its output, other than the kernels: one file each. docs/wrong-output.md has the method."""
