"""The command line, with gloo's sockets on loopback too. JAX has no option for that.

LATE delays the reading of weights by so many seconds, and JOIN shortens the wait for other processes.
"""

import functools
import os
import sys
import time

from jax._src.lib import _jax

from specjax.cli.main import main
from specjax.engine import hosts
from specjax.models.model import LanguageModel

_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
hosts.JOIN_SECONDS = int(os.environ.get("JOIN", hosts.JOIN_SECONDS))
if "LATE" in os.environ and sys.argv[-1] == "1":
    fill = LanguageModel.load_weights
    LanguageModel.load_weights = lambda *arguments: time.sleep(int(os.environ["LATE"])) or fill(*arguments)
sys.exit(main())
