"""What every other package needs: errors, the system's abilities, shared memory, torch's private names."""
