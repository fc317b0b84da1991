"""Runs models with llama.cpp. Its folders load the engine, so only workers import them."""
