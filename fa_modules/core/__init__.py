"""The records that describe a call, their checks, and what every layer needs to know about PyTorch."""
