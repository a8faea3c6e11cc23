"""What a program can use of pallas-zoo, one line for each name, flag and route."""

import dataclasses
import importlib.util
import inspect
from unittest import mock

import typer

import zoo
from zoo.tools import plots

# What docs/api.md makes public. None stands for every function and class that the module defines.
PUBLIC = {
    "zoo": zoo.__all__,
    "zoo.torch": ["accelerate", "wrap"],
    "zoo.tools.bench": ["race"],
    "zoo.tools.doctor": ["diagnose"],
    "zoo.tools.plots": [name for name in plots.__all__ if name != "Picture"],  # matplotlib's Figure
    "zoo.tools.roofline": ["Roofline", "TPU_V5E", "measure_roofline"],
    "lessons": ["grade", "has", "solution", "use_device"],
    "recipes.infer": ["LLM"],
    "recipes.infer.classify": ["Classifier"],
    "recipes.infer.engine": ["Engine", "Generation"],
    "recipes.infer.model": ["load"],
    "recipes.infer.sampling": ["Sampling"],
    "recipes.infer.scheduler": ["Request", "Scheduler"],
    "recipes.infer.upscale": ["upscale"],
    "recipes.models.decoder": None,
    "recipes.models.layers": ["Layers"],
    "recipes.models.resnet": None,
    "recipes.models.superres": None,
    "recipes.train.photos": ["Photos", "find_photos", "shrink"],
    "recipes.train.superres": ["score", "update"],
}
# The classes of the objects that those give, by a label. A program never imports them, so they may move.
RETURNED = {
    "Block": "zoo.tools.launches.costs:Block",
    "Build": "zoo.tools.compiling.compile:Build",
    "Candidate": "zoo.tools.tune:Candidate",
    "CheckReport": "zoo.tools.check:Report",
    "Comparison": "zoo.tools.tolerance:Comparison",
    "Compilation": "zoo.tools.compiling.compile:Compilation",
    "Completion": "recipes.infer.llm:Completion",
    "Config": "recipes.models.config:Config",
    "Diagnosis": "zoo.tools.doctor:Diagnosis",
    "Explanation": "zoo.tools.explain:Explanation",
    "Finding": "zoo.graph.report:Finding",
    "FuseReport": "zoo.graph.report:Report",
    "Launch": "zoo.tools.launches.costs:Launch",
    "Model": "recipes.infer.model:Model",
    "Piece": "recipes.infer.scheduler:Piece",
    "Profile": "zoo.tools.profiling.profile:Profile",
    "ProfileRow": "zoo.tools.profiling.profile:Row",
    "Score": "recipes.train.superres:Score",
    "Side": "zoo.core.tiles:Axis",
    "Steps": "zoo.tools.drawing.steps:Steps",
    "Target": "zoo.core.target:Target",
    "Timeline": "zoo.tools.timeline:Timeline",
    "Tuning": "zoo.tools.tune:Tuning",
}
COMMANDS = {
    "zoo": "zoo.cli",
    "recipes.infer": "recipes.infer.__main__",
    "recipes.train": "recipes.train.__main__",
}


def signature(fn):
    """Without annotations, and with `...` for a default that is no plain value."""

    def plain(parameter):
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, int | float | str | tuple | None):
            default = ...
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature(map(plain, inspect.signature(fn).parameters.values())))


def members(label, kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    ours = [base for base in kind.__mro__ if base.__module__.startswith(("zoo.", "recipes."))]
    for name in sorted({*fields, *(name for base in ours for name in vars(base))}):
        if not name.startswith("_"):
            value = getattr(kind, name, None)
            is_method = inspect.isroutine(value) and callable(value) and name not in fields
            yield f"{label}.{name}{signature(value) if is_method else ''}"


def importable():
    for path, names in PUBLIC.items():
        if path == "zoo.torch" and not importlib.util.find_spec(
            "torch"
        ):  # record a release with it installed
            continue
        module = importlib.import_module(path)
        own = (name for name, x in vars(module).items() if getattr(x, "__module__", None) == path)
        for name in names or sorted(name for name in own if not name.startswith("_")):
            value = getattr(module, name)
            yield f"{path}.{name}{signature(value) if callable(value) else ''}"
            if inspect.isclass(value):
                yield from members(f"{path}.{name}", value)


def returned():
    for label, place in RETURNED.items():
        module, name = place.split(":")
        yield from members(label, getattr(importlib.import_module(module), name))


def flags():
    for program, module in COMMANDS.items():
        for name, command in typer.main.get_command(importlib.import_module(module).app).commands.items():
            positional = [p for p in command.params if p.param_type_name == "argument"]
            for p in command.params:
                written = [f"argument {positional.index(p) + 1}"] if p in positional else p.opts
                for flag in [*written, *p.secondary_opts]:
                    yield f"$ {program} {name} {flag}"


def routes():
    from recipes.infer.server.app import create_app

    for route in create_app("model", mock.MagicMock(), mock.MagicMock(), 1).routes:
        yield from (f"{method} {route.path}" for method in sorted(route.methods))


def everything():
    return [*importable(), *returned(), *flags(), *routes()]
