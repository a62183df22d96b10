"""The parts that kernels are made of. None of them knows what a kernel computes.

| part           | knows                                          | modules                                    |
|----------------|------------------------------------------------|--------------------------------------------|
| atom           | one instruction's shape, types and layout      | `atoms`                                    |
| register tile  | which thread holds which element               | `registers`                                |
| shared tile    | its layout, and how an `operand` fills it      | `padded`, `swizzled` with `tma`            |
| other operands | how one is computed on the way, or held whole  | `computed`, `held`                         |
| decoding       | how quantized weights become numbers           | `codes`                                    |
| product        | how an atom is repeated over a tile            | `fma`, `mma`, `wgmma`                      |
| pipeline       | stages and barriers                            | `cooperative`, `specialized`               |
| tile scheduler | which block takes which tile                   | `scheduler`                                |
| reduction      | how partial results meet                       | `block_reduce`, `cluster_reduce`           |
| row sums       | how a left operand is summed beside a product  | `row_sums`                                 |
"""
