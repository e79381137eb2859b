"""Write the files that are made from the operator's models: `make crds`."""

from collections.abc import Iterator
from pathlib import Path

import yaml

from crail_operator.api.crds import definitions

ROOT = Path(__file__).parents[2]
NOTICE = "Made by `make crds` from operator/crail_operator/api; edit the models there."
SHARED = ("image", "resources", "placement", "rdma", "rpc", "podTemplate")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data):
        return True


def generated() -> dict[Path, str]:
    files = {ROOT / "docs/resources.md": "\n".join(_reference())}
    for crd in definitions():
        text = f"# {NOTICE}\n{yaml.dump(crd, Dumper=_Dumper, sort_keys=False, width=100)}"
        # Helm installs what is in a chart's own crds folder, and never deletes it.
        for folder in ("crds", "charts/crail-operator/crds"):
            files[ROOT / folder / f"{crd['spec']['names']['plural']}.yaml"] = text
    return files


def _reference() -> Iterator[str]:
    yield f"<!-- {NOTICE} -->\n# Resources\n"
    yield "To run a cluster, apply a NameNode and a DataNode. Most fields can be left out:\n"
    yield f"```yaml\n{(ROOT / 'examples/cluster.yaml').read_text()}```\n"
    yield "The tables list every field. `kubectl explain` shows the same text, and the status.\n"
    shared = {}
    for crd in definitions():
        schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        spec = schema["properties"]["spec"]
        shared |= {name: field for name, field in spec["properties"].items() if name in SHARED}
        own = {name: field for name, field in spec["properties"].items() if name not in SHARED}
        yield f"## {crd['spec']['names']['kind']}\n\n{schema['description']}\n"
        yield from _table(spec | {"properties": own})
    yield "## Fields of all but CrailNode\n"
    yield from _table({"properties": shared})


def _table(spec) -> Iterator[str]:
    yield "| Field of `spec` | Type | Default | Meaning |\n| --- | --- | --- | --- |"
    yield from _rows(spec, "")
    yield ""


def _rows(schema, prefix) -> Iterator[str]:
    for name, field in schema.get("properties", {}).items():
        default = field.get("default")
        shown = f"`{str(default).lower() if isinstance(default, bool) else default}`"
        if name in schema.get("required", ()):
            shown = "required"
        elif default in (None, {}) or isinstance(default, list):
            shown = ""
        yield f"| `{prefix}{name}` | {_type(field)} | {shown} | {field['description']} |"
        yield from _rows(field, f"{prefix}{name}.")
        yield from _rows(field.get("items", {}), f"{prefix}{name}[].")


def _type(field) -> str:
    if "enum" in field:
        return ", ".join(f"`{choice}`" for choice in field["enum"])
    if "maximum" in field:
        return f"{field['minimum']} to {field['maximum']}"
    if "additionalProperties" in field:
        return "map"
    return field.get("type", "quantity")


if __name__ == "__main__":
    for path, text in generated().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
