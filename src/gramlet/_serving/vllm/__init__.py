"""Packs in vLLM: CP and GateRQ, for DeepSeek and Qwen."""
