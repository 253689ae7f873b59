"""A detector's scores, errors and saliency maps."""
