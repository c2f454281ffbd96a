"""Every public function, class and method has a complete numpydoc docstring."""

import annotationlib
import dataclasses
import inspect
import re
from enum import Enum
from functools import cached_property

import jaxglm as jg
import jaxglm.sklearn
from jaxglm.inference.hypothesis import HypothesisTest
from jaxglm.resampling.bootstrap import Bootstrap
from jaxglm.resampling.crossval import CrossValidation
from jaxglm.resampling.meanvar import MeanVariance

# The library constructs these, so their constructors are not public.
RESULT_CLASSES = {jg.Fit, jg.Fits, jg.Scan, jg.Study, jg.ExecutionPlan, jg.kernel.KernelFit}
RESULT_CLASSES |= {Bootstrap, CrossValidation, HypothesisTest, MeanVariance}
# The other methods of these base classes are called only by the library.
SUBCLASS_INTERFACE = {"variance", "unit_deviance", "saturated", "draw", "cdf", "log_density", "starts", "of", "mean"}


def is_from_jaxglm(value):
    return getattr(value, "__module__", "").partition(".")[0] == "jaxglm"


def collect_exports():
    """Return the public functions and classes, by name."""
    exports = {name: getattr(jg, name) for name in jg.__all__} | {cls.__name__: cls for cls in RESULT_CLASSES}
    for module in (jg.kernel, jg.generators, jg.sklearn, jg.datasets):
        defined_names = [name for name, value in vars(module).items() if inspect.getmodule(value) is module]
        for name in getattr(module, "__all__", defined_names):
            if not name.startswith("_"):
                exports[f"{module.__name__.rpartition('.')[2]}.{name}"] = getattr(module, name)
    return {name: value for name, value in exports.items() if callable(value)}


def collect_members(cls):
    """Return the public methods and properties of `cls`, except overrides and those inherited from other packages."""
    members = {}
    for owner in filter(is_from_jaxglm, reversed(cls.__mro__)):
        for name, value in vars(owner).items():
            if name.startswith("_") or (issubclass(cls, jg.Family | jg.Link) and name not in SUBCLASS_INTERFACE):
                continue
            function = getattr(value, "__func__", value)
            is_method = inspect.isfunction(function) and is_from_jaxglm(function)
            is_override = any(
                getattr(item, "__override__", False) for item in (value, getattr(value, "fget", function))
            )
            if (is_method or isinstance(value, property | cached_property)) and not is_override:
                members[f"{owner.__name__}.{name}"] = function
    return members


def parse_sections(docstring):
    """Return the body of each numpydoc section, by title."""
    _, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", docstring, flags=re.M)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def find_omissions(value):
    """Return the sections and parameters that the docstring of `value` lacks."""
    docstring = inspect.cleandoc(value.__doc__ or "")
    is_class = inspect.isclass(value)
    if not docstring or (dataclasses.is_dataclass(value) and docstring.startswith(f"{value.__name__}(")):
        return ["docstring"]
    if isinstance(value, property | cached_property):
        return []
    if is_class and (value in RESULT_CLASSES or issubclass(value, Exception | Enum | jg.Link)):
        return []  # no public constructor parameters: links are created by `Link.of`
    sections = parse_sections(docstring)
    signature = inspect.signature(value, annotation_format=annotationlib.Format.STRING)
    entries = re.findall(r"^([*\w][*\w, ]*?)(?: ?:.*)?$", sections.get("Parameters", ""), re.M)
    documented_names = {"self", "cls", *re.findall(r"\w+", " ".join(entries))}
    if is_class and "__init__" not in vars(value):  # the variadic parameters of a base class serve other subclasses
        documented_names |= {name for name, item in signature.parameters.items() if item.kind is item.VAR_KEYWORD}
    omissions = [f"parameter {name}" for name in signature.parameters if name not in documented_names]
    if not is_class and signature.return_annotation != "None" and not sections.keys() & {"Returns", "Yields"}:
        omissions.append("Returns")
    if ">>>" not in sections.get("Examples", ""):
        omissions.append("Examples")
    return omissions


def test_incomplete_docstring_is_detected():
    def scale(values, *, factor):
        """Multiply `values` by `factor`.

        Parameters
        ----------
        values : array_like
            Multiplied by factor.
        """

    assert find_omissions(scale) == ["parameter factor", "Returns", "Examples"]
    assert find_omissions(jg.datasets.load) == []


def test_public_docstrings_list_parameters_returns_and_examples():
    exports = collect_exports()
    for cls in [value for value in exports.values() if inspect.isclass(value)]:
        exports |= collect_members(cls)
    assert {"glm", "Fit.summary", "Family.variance", "kernel.fit", "sklearn.GLMRegressor"} <= exports.keys()
    omissions = [f"{name}: {', '.join(items)}" for name, value in exports.items() if (items := find_omissions(value))]
    assert not omissions, "\n".join(omissions)
