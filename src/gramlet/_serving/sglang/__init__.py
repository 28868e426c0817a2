"""Packs in SGLang: CP, for DeepSeek and Qwen."""
