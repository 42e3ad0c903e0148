"""What runs on the host, once for each signature: it decides which buffers and launches a call consists of."""
