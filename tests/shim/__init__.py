"""As a pytest plugin, this puts the emulated build in FASTREC_SHIM in the place of fastrec._cuda."""

import importlib.util
import os
import sys

if path := os.environ.get("FASTREC_SHIM"):
    spec = importlib.util.spec_from_file_location("fastrec._cuda", path)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
