"""What every runtime is read into, and every analysis works on."""
