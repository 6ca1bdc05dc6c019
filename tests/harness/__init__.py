"""What the tests stand on: ranks in worker processes, buffers on any device, and the reference."""
