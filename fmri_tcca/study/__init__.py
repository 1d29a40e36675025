"""Multi-run studies: input discovery, scheduling and group summaries."""
