"""The command line, with gloo's sockets on loopback too. JAX has no option for that."""

import functools
import sys

from jax._src.lib import _jax

from specjax.cli.main import main

_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
sys.exit(main())
