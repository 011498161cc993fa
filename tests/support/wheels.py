"""Vendors' real packages, for the tests marked `wheels`. They are downloaded and read, never imported."""

import ast
import inspect
import subprocess
import sys
import zipfile

from polyport.disk_cache import cache_folder


def wheel(requirement, *pip_options):
    """The wheel of `name==version`, as an open zip file."""
    folder = cache_folder("test-wheels") / requirement
    if not any(folder.glob("*.whl")):
        command = ["pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder, *pip_options]
        subprocess.run([sys.executable, "-m", *command, requirement], check=True)
    return zipfile.ZipFile(next(folder.glob("*.whl")))


def real_parameters(source, qualified_name):
    """The positional and the keyword-only parameter names of a function or `Class.method` in some source."""
    node = ast.parse(source)
    for name in qualified_name.split("."):
        node = [child for child in node.body if getattr(child, "name", None) == name][-1]  # after any overloads
    return [each.arg for each in (*node.args.posonlyargs, *node.args.args)], [each.arg for each in node.args.kwonlyargs]


def real_function(source, name, **names):
    """One function of some source, without its decorators. `names` are all the globals that it sees."""
    [node] = (child for child in ast.parse(source).body if getattr(child, "name", None) == name)
    node.decorator_list = []
    exec(f"from __future__ import annotations\n{ast.unparse(node)}", names)
    return names[name]


def assert_stands_in_for(standin, source, qualified_name):
    """Any call that the stand-in accepts binds in the same way to the real function."""
    positional, keyword_only = real_parameters(source, qualified_name)
    own = inspect.signature(standin).parameters.values()
    own_positional = [each.name for each in own if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    assert own_positional == positional[: len(own_positional)]
    assert {each.name for each in own} <= {*positional, *keyword_only}
