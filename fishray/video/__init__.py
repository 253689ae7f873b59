"""Video indexing, decoding, sampling, drawing and encoding. The only package that imports PyAV."""
