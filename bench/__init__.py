"""The benchmarks. scripts/bench.sh runs them, and docs/benchmarks.md gives their method."""
