"""The benchmarks. README.md describes the layout."""
