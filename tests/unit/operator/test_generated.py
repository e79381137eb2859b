from crail_operator.api.crds import definitions
from tests.lab.generate import generated


def test_the_generated_files_match_the_models():
    files = generated()
    assert [path.name for path, text in files.items() if path.read_text() != text] == [], (
        "make crds"
    )
    folders = {path.parent for path in files if path.suffix == ".yaml"}
    assert {path for folder in folders for path in folder.iterdir()} <= files.keys()


def test_every_field_has_a_description():
    def undescribed(schema, path):
        for name, field in schema.get("properties", {}).items():
            if not field.get("description"):
                yield f"{path}.{name}"
            yield from undescribed(field.get("items", field), f"{path}.{name}")

    for crd in definitions():
        schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        assert list(undescribed(schema, crd["metadata"]["name"])) == []
