"""Training and quantization commands."""
