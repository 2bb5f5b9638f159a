from casckpt._base.progress import Meter as Meter
from casckpt._base.progress import Progress as Progress
