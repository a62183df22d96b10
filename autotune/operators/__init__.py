"""The built-in operators, their workload strings, and `@autotune.workload`."""
