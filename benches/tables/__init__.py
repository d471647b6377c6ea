"""The tables that `benches/run` prints."""
