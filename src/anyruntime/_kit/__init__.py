"""The parts that every backend is built from. `anyruntime.backends` makes them public."""
