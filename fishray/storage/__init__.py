"""Files on a disk or in S3."""
