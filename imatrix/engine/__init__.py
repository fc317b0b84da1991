"""The only code that knows ctypes or llama.cpp. Runs in worker processes."""
