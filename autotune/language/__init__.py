"""The definition language, the built-in operators, workload strings and the reference."""
