"""Detection as a stream of typed rows: scan and partition, detect and publish, and collect on the driver."""
