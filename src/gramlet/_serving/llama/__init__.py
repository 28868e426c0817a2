"""Serving an attached GGUF from stock llama.cpp, through the plug-in that `csrc/ggml` builds."""
