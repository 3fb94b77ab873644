"""The small random models. Each file here is a group, whose records are in data/GROUP/."""

from importlib import import_module
from pkgutil import iter_modules

GROUPS = {module.name: import_module(f"{__name__}.{module.name}").CASES for module in iter_modules(__path__)}
CASES = {name: case for cases in GROUPS.values() for name, case in cases.items()}
assert len(CASES) == sum(map(len, GROUPS.values())), "two groups have a case of the same name"
