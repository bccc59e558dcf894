"""What a compiled program runs on: devices, compiler options, the cache, files and progress."""
