"""ExecuTorch's ETDump, ETRecord and program, and how they fit together."""
