"""The manifests in examples/, with the image under test."""

import yaml

from tests.lab.kube import IMAGE, ROOT

EXAMPLES = ROOT / "examples"


def example_text(name):
    return (EXAMPLES / name).read_text().replace("crail-operator:0.2.0", IMAGE)


def example(name):
    return yaml.safe_load(example_text(name))
