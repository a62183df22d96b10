"""What networks hold besides products. The sketch rules schedule them, and some also have a template.

Their names start with `net.`, so that users can give their own workloads names such as softmax or pad.
"""

from autotune.operators.network.compute import COMPUTE
from autotune.operators.network.conv_pair import CONV_PAIR
from autotune.operators.network.conv_sum import CONV_SUM
from autotune.operators.network.elementwise import ELEMENTWISE
from autotune.operators.network.mlp import MLP
from autotune.operators.network.pool import POOL
from autotune.operators.network.rearrange import CONCAT, PAD
from autotune.operators.network.reduce import REDUCE
from autotune.operators.network.resize import RESIZE
from autotune.operators.network.stem import STEM

NETWORK_OPERATORS = (ELEMENTWISE, POOL, CONCAT, PAD, REDUCE, RESIZE, COMPUTE, MLP, CONV_PAIR, CONV_SUM, STEM)
