"""Lists the public surface, one fact a line. To pin additions: python -m tests.compat.surface"""

import dis
import importlib.metadata
import inspect
import itertools
import re
from pathlib import Path

import click
import yaml

import crail
from crail import h5
from crail.cli import main
from crail.client.reader import Reader
from crail.client.writer import Writer
from crail.integrations.fsspec import CrailFileSystem
from crail.net.rdma.settings import GroupSettings, RpcSettings
from crail_operator.api import names

ROOT = Path(__file__).parents[2]
PINNED = Path(__file__).with_name("surface.txt")
# Users get the other classes' objects from these, and do not make them.
CONSTRUCTED = crail.Client, crail.LocalCluster, h5.File, CrailFileSystem


def surface():
    parts = python(), commands("crail", main), schemas(), chart_values(), names_in_source()
    return sorted({line for part in parts for line in part})


def python():
    named = {f"{m.__name__}.{name}": getattr(m, name) for m in (crail, h5) for name in m.__all__}
    named |= {"open(rb)": Reader, "open(wb)": Writer, "fsspec": CrailFileSystem}
    for name, value in named.items():
        yield f"python {name}{signature(value)}"
        if inspect.isclass(value):
            for base in filter(is_ours, value.__mro__):
                for member in vars(base):
                    if not member.startswith("_"):
                        yield f"python {name}.{member}{signature(getattr(value, member))}"
                yield from (f"python {name}.{attribute}" for attribute in set_on_objects(base))
    for entry in importlib.metadata.distribution("crail-operator").entry_points:
        yield f"entry point {entry.group} {entry.name}"


def set_on_objects(kind):
    """The public attributes that a class's methods assign to `self`."""
    for method in filter(inspect.isfunction, vars(kind).values()):
        for before, step in itertools.pairwise(dis.get_instructions(method)):
            if step.opname == "STORE_ATTR" and not step.argval.startswith("_"):
                loaded = before.argval
                if (loaded[-1] if isinstance(loaded, tuple) else loaded) == "self":
                    yield step.argval


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("crail")


def signature(value):
    if not (
        any(value is kind for kind in CONSTRUCTED) or (inspect.isfunction(value) and is_ours(value))
    ):
        return ""
    parameters = inspect.signature(value).parameters.values()
    plain = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return re.sub(r" at 0x\w+", "", str(plain))


def commands(name, command):
    yield f"cli {name}"
    for parameter in command.params:
        for option in (*parameter.opts, *parameter.secondary_opts):
            yield f"cli {name} {option}" + " required" * parameter.required
    if isinstance(command, click.Group):
        context = click.Context(command)
        for child in command.list_commands(context):
            yield from commands(f"{name} {child}", command.get_command(context, child))


def schemas():
    for path in (ROOT / "crds").glob("*.yaml"):
        definition = yaml.safe_load(path.read_text())["spec"]
        for version in definition["versions"]:
            name = f"crd {version['name']} {definition['names']['kind']}"
            yield from fields(name, version["schema"]["openAPIV3Schema"])


def chart_values():
    schema = ROOT / "charts" / "crail-operator" / "values.schema.json"
    yield from fields("chart ", yaml.safe_load(schema.read_text()))


def fields(name, schema):
    for key, field in schema.get("properties", {}).items():
        facts = [f"{fact}={field[fact]}" for fact in ("type", "default", "enum") if fact in field]
        yield " ".join(
            [f"{name}.{key}", *facts, *["required"] * (key in schema.get("required", ()))]
        )
        yield from fields(f"{name}.{key}", field.get("items", field))


def names_in_source():
    """Metrics, variables and labels, as the source spells them or the manual does."""
    source = [*ROOT.glob("runtime/**/*.py"), *ROOT.glob("operator/**/*.py")]
    manual = list(ROOT.glob("docs/*.md"))
    for kind, pattern, paths in [
        ("metric", r'"(crail_(?!operator")[a-z_]+)"', source),
        ("variable", r"\b(CRAIL_(?!TEST_)[A-Z_]*[A-Z])\b", source + manual),
    ]:
        for path in paths:
            yield from (f"{kind} {name}" for name in re.findall(pattern, path.read_text()))
    for prefix, settings in ("RDMA", GroupSettings), ("RPC", RpcSettings):
        yield from (f"variable CRAIL_{prefix}_{name.upper()}" for name in settings.__annotations__)
    labels = (value for value in vars(names).values() if isinstance(value, str))
    yield from (f"label {label}" for label in labels if re.fullmatch(r"[a-z.]+/[a-z-]+", label))


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
