"""Inference with OpenVINO or PyTorch."""
