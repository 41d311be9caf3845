"""What every benchmark shares: timing, memory, peers, the floor and the report."""
