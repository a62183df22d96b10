"""The search: tuners that propose configs, the cost model, and the loop that measures them."""
