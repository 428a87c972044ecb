import os
import sys

from helpers import GPU

from nvfp4_plugins.standins.environment import OPENRLHF_ON_CPU, OPENRLHF_PACKAGES

os.environ |= {} if GPU else OPENRLHF_ON_CPU
sys.path.append(str(OPENRLHF_PACKAGES))
