"""What the audit, the doctor and the benchmark share in their reports."""
