"""Species: the class list, embeddings of track crops, and the classifier that learns from named tracks."""
