"""The parts of tools/benchmark.py: its inputs, the peers, and the process that times one side."""
