"""Imports the guest from memory, in a sandbox's Python. It runs before the rest, as a script."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, ModuleType

# The boot program supplies the code of each module.
modules: "dict[str, CodeType]" = globals()["modules"]


class Importer:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in modules:
            return None
        return type(sys.__spec__)(name, self, is_package=name == "guest")  # type: ignore[arg-type]

    def create_module(self, spec: object) -> None:
        pass

    def exec_module(self, module: "ModuleType") -> None:
        exec(modules.pop(module.__name__), vars(module))


sys.meta_path.insert(0, Importer())  # type: ignore[arg-type]

# Only the compiler uses what is imported from `__future__`, which many images would compile anew.
future = sys.modules["__future__"] = type(sys)("__future__")
vars(future)["annotations"] = None
__import__("guest.server")
del sys.modules["__future__"]
