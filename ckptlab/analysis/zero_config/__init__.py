"""DeepSpeed's `zero_optimization` section: what each setting comes to, and what is wrong with it."""

from ckptlab.analysis.zero_config.loading import load_config
from ckptlab.analysis.zero_config.resolving import zero_settings

__all__ = ["load_config", "zero_settings"]
