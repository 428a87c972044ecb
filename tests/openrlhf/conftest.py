import os
import sys

from helpers import GPU
from openrlhf_standins import OPENRLHF_ON_CPU, OPENRLHF_PACKAGES

os.environ |= {} if GPU else OPENRLHF_ON_CPU
sys.path.append(str(OPENRLHF_PACKAGES))
