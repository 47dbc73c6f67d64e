import sys

from rl_eval_callback.cli import main

sys.exit(main())
