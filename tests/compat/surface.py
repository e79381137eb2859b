"""Lists the public surface, one fact a line. To pin additions: python -m tests.compat.surface

A fact is listed only if the manual shows it and the product has it. So removing something from
either one changes the list, and a name that the manual does not show is free to change. Objects
are reached as a user reaches them, from a running cluster, so their classes may move as well.
"""

import functools
import importlib.metadata
import inspect
import json
import re
from pathlib import Path

import click
import fsspec
import h5py
import yaml

import crail
from crail import h5
from tests.cluster import Cluster
from tests.waiting import until

ROOT = Path(__file__).parents[2]
PINNED = Path(__file__).with_name("surface.txt")
ENTRY_POINTS = importlib.metadata.distribution("crail-operator").entry_points


def surface():
    with Cluster(datanodes=2, dead_time=2) as cluster:
        cluster.add_objectserver()
        fs = cluster.connect()
        fs.put("/file", bytes(100_000), replication=2)
        (bucket := cluster.directory / "bucket").mkdir()
        cluster.add_backing("/backed", bucket)
        facts = [
            *store_api(fs),
            *aio_api(cluster),
            *h5_api(fs),
            *torch_api(fs),
            *fsspec_api(cluster),
            *json_keys(cluster),
        ]
    facts += commands("crail", ENTRY_POINTS["crail"].load())
    facts += (f"entry point {entry.group} {entry.name}" for entry in ENTRY_POINTS)
    facts += [*resource_fields(), *chart_values(), *variables(), *metrics(), *kubernetes_names()]
    return sorted(set(facts))


# The manual


@functools.cache
def manual(page="*"):
    """One page of the manual, or all of them. The architecture page is for contributors."""
    pages = sorted(set(ROOT.glob(f"docs/{page}.md")) - {ROOT / "docs/architecture.md"})
    return "\n".join(path.read_text() for path in pages)


@functools.cache
def shown(page="*"):
    """The words and options that a page has in its code blocks and between backticks."""
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", manual(page), re.S))
    return {*re.findall(r"\w+", code), *re.findall(r"(?<![\w-])--?\w[\w-]*", code)}


def first_column(page, heading):
    """The words between backticks in the first column of the tables under a heading."""
    section = manual(page).partition(f"\n## {heading}")[2].partition("\n## ")[0]
    return re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|([^|]*)", section, re.M)))


# Python


def store_api(fs):
    for name in shown() & set(crail.__all__):
        yield f"python crail.{name}"
    yield from parameters("crail.connect", crail.connect)
    yield from parameters("crail.LocalCluster", crail.LocalCluster)
    methods = {name for name in shown("python") if inspect.ismethod(getattr(fs, name, None))}
    yield from members("connect()", fs, methods)

    # Names such as `size` are all over the page, so each object's own are spelled out here.
    fs.create_splits("splits", ["/file"])
    with (
        crail.LocalCluster(datanodes=0, objectservers=0) as cluster,
        fs.open("/file") as reader,
        fs.open("/written", "wb") as writer,
        fs.open_bag("/") as bag,
        next(fs.splits("splits")) as split,
    ):
        for label, value, names in [
            ("LocalCluster()", cluster, "close connect"),
            ("open(rb)", reader, "close pread read readinto readline seek"),
            ("open(wb)", writer, "close discard write"),
            ("open_bag()", bag, "readline"),
            ("stat()", fs.stat("/file"), "expires id is_dir mtime replication size"),
            ("usage()", fs.usage(), "files free resident size stored"),
            ("locations()[0]", fs.locations("/file")[0], "locations offset size"),
            ("splits()[0]", split, "done header index offset path read size"),
            ("splits_status()", fs.splits_status("splits"), "done failed leased total"),
        ]:
            yield from members(label, value, shown("python") & set(names.split()))


def aio_api(cluster):
    """Its methods are the blocking client's, and tests/aio keeps their parameters the same."""
    yield from parameters("crail.aio.connect", crail.aio.connect)
    fs = crail.aio.Client(cluster.url, cluster.token)
    methods = (name for name in shown("python") if inspect.ismethod(getattr(fs, name, None)))
    yield from (f"python aio.connect().{name}" for name in methods if not name.startswith("_"))


def h5_api(fs):
    """The manual promises h5py's high-level API, and adds to `File`."""
    for name in h5.__all__:
        if hasattr(h5py, name) or name in shown("hdf5"):
            yield f"python h5.{name}"
    yield from parameters("h5.File", h5.File, shown("hdf5") | parameter_names(h5py.File))
    with h5.File("/container", "w", client=fs) as file:
        file["type"] = h5py.string_dtype(length=1)
        file["soft"], file["external"] = h5.SoftLink("/"), h5.ExternalLink("/other", "/")
        for model, value in [
            (h5py.File, file),
            (h5py.Group, file.create_group("group")),
            (h5py.Dataset, file.create_dataset("dataset", (1,), "i4")),
            (h5py.Datatype, file["type"]),
            (h5py.AttributeManager, file.attrs),
        ]:
            yield from members(f"h5.{model.__name__}", value, dir(model), model)
        additions = {"refresh", "remove_snapshot", "snapshot", "transaction", "version"}
        yield from members("h5.File", file, shown("hdf5") & additions)


def torch_api(fs):
    for name in shown("pytorch") & set(crail.torch.__all__):
        yield from parameters(f"crail.torch.{name}", getattr(crail.torch, name))
    loader = crail.torch.SplitLoader("splits", list, client=fs)
    yield from members("SplitLoader()", loader, {"epoch", "load_state_dict", "state_dict"})


def fsspec_api(cluster):
    model = fsspec.AbstractFileSystem
    fs = fsspec.filesystem("crail", url=cluster.url, token=cluster.token, skip_instance_cache=True)
    yield from parameters("fsspec", fs.__init__)
    yield from members("fsspec", fs, shown("fsspec") & set(dir(model)), model)


def members(label, value, names, model=None):
    """Those of `names` that `value` has. With a `model` class, only its parameters count."""
    for name in set(names) & set(dir(value)):
        if name.startswith("_"):
            continue
        yield f"python {label}.{name}"
        # The class comes first, since a writer puts a wrapper around its own `write`.
        member = inspect.getattr_static(type(value), name, inspect.getattr_static(value, name))
        if inspect.isfunction(member) and member.__module__.startswith("crail."):
            public = model and parameter_names(getattr(model, name))
            yield from parameters(f"{label}.{name}", getattr(value, name), public)


def parameter_names(function):
    return set(inspect.signature(function).parameters)


def parameters(label, function, public=None):
    """A line for each, so that a new optional parameter is an addition and not a change."""
    for position, parameter in enumerate(inspect.signature(function).parameters.values(), 1):
        name, kind = parameter.name, parameter.kind
        if kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) or name.startswith("_"):
            continue
        if public is not None and name not in public:
            continue
        place = "keyword" if kind is parameter.KEYWORD_ONLY else position
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        default = re.sub(r" at 0x\w+", "", default)
        spelling = "_" if kind is parameter.POSITIONAL_ONLY else name
        yield f"python {label}({place}: {spelling}{default})"


# The command line


def commands(name, command):
    yield f"cli {name}"
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for position, argument in enumerate(arguments, 1):
        repeated, required = " repeated" * (argument.nargs == -1), " required" * argument.required
        yield f"cli {name} argument {position}{repeated}{required}"
    for option in command.params:
        spellings = {*option.opts, *option.secondary_opts}
        if isinstance(option, click.Option) and not option.hidden and spellings & shown():
            yield from (f"cli {name} {each}" + " required" * option.required for each in spellings)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for child in shown("cli") & set(command.list_commands(context)):
            yield from commands(f"{name} {child}", command.get_command(context, child))


def json_keys(cluster):
    """Runs each command in the manual's table of `--json` keys. It ends by killing a DataNode."""
    arguments = {
        "stat": ["/file"],
        "bench": ["--size", "64Ki", "--seconds", "0.001"],
        "h5 ls": ["/container"],
        "h5 log": ["/container"],
    }
    rows = dict(re.findall(r"^\| `([\w ]+) --json` \|(.*)\|$", manual("cli"), re.M))
    rows["status"] += manual("backing").partition("\n## Status")[2].partition("\n## ")[0]
    for command in sorted(rows, key=lambda command: command == "fsck"):
        if command == "fsck":  # Its list of problems needs an entry.
            cluster.datanodes[0].kill()
            until(lambda: cluster.status().under_replicated)
        output = cluster.cli(*command.split(), "--json", *arguments.get(command, [])).stdout
        for path in key_paths(json.loads(output)):
            if f"`{path[-1]}`" in rows[command]:
                yield f"json {command} .{'.'.join(path)}"


def key_paths(value, above=()):
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, above)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield (*above, key)
            yield from key_paths(item, (*above, key))


# Kubernetes


def resource_fields():
    """All of them: the manual lists each `spec`, and sends users to `kubectl explain` for more."""
    for path in (ROOT / "crds").glob("*.yaml"):
        definition = yaml.safe_load(path.read_text())["spec"]
        for version in definition["versions"]:
            name = f"crd {version['name']} {definition['names']['kind']}"
            yield from fields(name, version["schema"]["openAPIV3Schema"])


def chart_values():
    schema = json.loads((ROOT / "charts/crail-operator/values.schema.json").read_text())
    values = {key: value for key, value in schema["properties"].items() if key in shown("install")}
    yield from fields("chart ", schema | {"properties": values})


def fields(name, schema):
    for key, field in schema.get("properties", {}).items():
        facts = [f"{fact}={field[fact]}" for fact in ("type", "default", "enum") if fact in field]
        required = ["required"] * (key in schema.get("required", ()))
        yield " ".join([f"{name}.{key}", *facts, *required])
        yield from fields(f"{name}.{key}", field.get("items", field))


# Variables, metrics, labels and reasons. Many of them show only on Kubernetes or with an RDMA
# device, so this checks just that the source still spells them. Other tests check what they do.


@functools.cache
def source():
    paths = [*ROOT.glob("runtime/**/*.py"), *ROOT.glob("operator/**/*.py")]
    return "\n".join(path.read_text() for path in paths)


def variables():
    names = set(re.findall(r"\bCRAIL_(?!TEST_)[A-Z_]*[A-Z]\b", manual()))
    for prefix, heading in ("CRAIL_RDMA_", "Endpoint groups"), ("CRAIL_RPC_", "The RPC server"):
        names |= {prefix + setting for setting in first_column("rdma", heading)}
    for name in names:
        if re.search(re.sub(r"^CRAIL_(RDMA_|RPC_)?", "", name) + r"\b", source(), re.I):
            yield f"variable {name}"


def metrics():
    for name, labels in re.findall(r"`(crail_[a-z_]+)(\{[a-z_,]+\})?`", manual()):
        words = name.removesuffix("_total"), *re.findall(r"\w+", labels)
        if all(f'"{word}"' in source() for word in words):
            yield f"metric {name}{labels}"


def kubernetes_names():
    for prefix, name in re.findall(r"(crail\.dev|app\.kubernetes\.io)/([a-z-]+)\b", manual()):
        if f'/{name}"' in source():
            yield f"label {prefix}/{name}"
    for reason in first_column("operations", "Reasons in the Ready condition"):
        if f'"{reason}"' in source():
            yield f"reason {reason}"


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
