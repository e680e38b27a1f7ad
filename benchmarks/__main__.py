"""`python -m benchmarks [NAME...]` runs the named benchmarks, or all of them."""

import importlib
import pkgutil
import sys

import benchmarks
from benchmarks import harness

found = {
    module.name: importlib.import_module(f"benchmarks.{module.name}")
    for module in pkgutil.iter_modules(benchmarks.__path__)
    if module.name in sys.argv[1:] or (len(sys.argv) == 1 and module.name != "__main__")
}
if unknown := set(sys.argv[1:]) - set(found):
    sys.exit(f"There is no benchmark {min(unknown)}.")
for name, module in found.items():
    if hasattr(module, "main"):
        print(f"\n== {name}", flush=True)
        module.main()
        harness.save(harness.RESULTS)
