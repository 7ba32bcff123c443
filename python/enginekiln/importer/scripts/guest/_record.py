"""Stands in for the engine's server: logs the command and the variables that it was given."""

import json
import os
import sys

from _stubs import log

if __name__ == "__main__":
    log("call", json.dumps([sys.argv[1:], dict(os.environ)]))
