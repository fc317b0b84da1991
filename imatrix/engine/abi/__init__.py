"""What we assume of llama.cpp's structures, numbers and log, and the only use of ctypes."""
