"""The stages of a plan. Each is one kernel, with what it will cost and how it is built."""
