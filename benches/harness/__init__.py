"""Servers, clients and measurements that the benchmarks share."""
