"""Matrix products: every sum of products whose axes sort into batch, rows, columns and k.

`problem` sorts a definition's axes, and `packing` rewrites its operands into layouts that a core wants. Every core
ends in the one `epilogue`.

| core          | shared tiles | pipeline                  | atom                 | algorithm in   |
|---------------|--------------|---------------------------|----------------------|----------------|
| `cpu`         | own panel    | none                      | FMA on vectors       | `cpu`          |
| `small_batch` | none         | none; threads share out k | FMA                  | `small_batch`  |
| `simt`        | padded       | cooperative               | FMA                  | `cooperative`  |
| `mma`         | padded       | cooperative               | `mma.sync`           | `cooperative`  |
| `wgmma`       | swizzled     | specialized               | `wgmma`              | `wgmma_kernel` |

With `patches`, the wgmma core takes a convolution's rows as squares of pixels. `phases` turns a transposed
convolution into products. `quantized` gives a core eight-bit operands, or a weight as codes that it decodes in
registers; for those, wgmma has another left operand, in `wgmma_decoding`. `projection` takes in a gate or a norm.

A core can compute its left operand in place of reading it (`packing.computed_by`); wgmma does in `wgmma_gathering`.
In `chained`, that operand is the result of another product.
"""
