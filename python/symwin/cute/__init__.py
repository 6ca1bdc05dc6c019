"""Device functions for kernels in CuTe DSL. They need `pip install 'symwin[cute]'`."""
