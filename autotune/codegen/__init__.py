"""From plans to programs: the IR, its printers and the parts that kernels are made of."""
