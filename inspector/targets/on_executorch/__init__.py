"""Lowers a program for ExecuTorch, and runs it in another process or on another machine."""
