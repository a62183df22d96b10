"""What networks hold besides products. These are plain definitions, and only the sketch rules schedule them.

Their names start with `net.`, so that users can give their own workloads names such as softmax or pad.
"""

from autotune.language.network.elementwise import ELEMENTWISE
from autotune.language.network.pool import POOL
from autotune.language.network.rearrange import CONCAT, PAD
from autotune.language.network.reduce import REDUCE
from autotune.language.network.resize import RESIZE

NETWORK_OPERATORS = (ELEMENTWISE, POOL, CONCAT, PAD, REDUCE, RESIZE)
