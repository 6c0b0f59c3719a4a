"""The command line, with gloo's sockets on loopback too. JAX has no option for that.

LATE delays the reading of weights by so many seconds, and JOIN shortens the wait for other processes.
AT_STEP=4:SIGTERM sends process 1 that signal once it has trained that step. 4:error gives it an error.
"""

import functools
import os
import signal
import sys
import time

from jax._src.lib import _jax

from specjax.cli.main import main
from specjax.engine import hosts
from specjax.models.model import LanguageModel
from specjax.utils import termination

_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
hosts.JOIN_SECONDS = int(os.environ.get("JOIN", hosts.JOIN_SECONDS))
if "LATE" in os.environ and sys.argv[-1] == "1":
    fill = LanguageModel.load_weights
    LanguageModel.load_weights = lambda *arguments: time.sleep(int(os.environ["LATE"])) or fill(*arguments)
if "AT_STEP" in os.environ and sys.argv[-1] == "1":
    from specjax import SpecjaxError
    from specjax.distill.folders import MetricsLog
    from specjax.distill.trainer import Trainer

    add, (last, event) = MetricsLog.add, os.environ["AT_STEP"].split(":")

    def fail(*arguments):
        raise SpecjaxError("a file cannot be read")

    def add_and_act(self, kind, step, **values):
        add(self, kind, step, **values)
        if step == int(last) and event == "error":
            Trainer.batch = fail
        elif step == int(last):
            os.kill(os.getpid(), signal.Signals[event])
            termination.requested.wait(60)  # it is the main thread that hears of it

    MetricsLog.add = add_and_act
sys.exit(main())
