"""What a pod's author writes is checked, and stays text."""

import random

import pytest

from crail.wire.paths import normalize
from crail.wire.tokens import TokenSettings, parse_token_file
from crail_csi.spec import VolumeSpec, parse, pod_uid

UID = "6f1c1d0e-8a3b-4c55-9d7e-0123456789ab"
TARGET = f"/var/lib/kubelet/pods/{UID}/volumes/kubernetes.io~csi/store/mount"
POD = {"csi.storage.k8s.io/pod.namespace": "team", "csi.storage.k8s.io/pod.name": "job"}
SECRET = {"CRAIL_URL": "crail://demo-namenode:9060", "CRAIL_TOKEN": "the-secret-token"}


def spec(attributes=None, secret=None, options=()):
    return parse(TARGET, POD | (attributes or {}), SECRET | (secret or {}), False, options)


@pytest.mark.parametrize("typed", ["/a/b", "a/b", "/a/b/", " /a//b\n", "/a/c/../b"])
def test_a_path_may_be_typed_in_several_ways(typed):
    assert spec({"path": typed}).path == "/a/b"


def test_the_defaults_and_what_comes_from_files():
    saved = {"CRAIL_URL": "\ufeffCRAIL://Demo-NameNode/\r\n", "CRAIL_TOKEN": "the-secret\n-token\n"}
    assert spec(secret=saved) == spec()
    assert (spec().path, spec().read_only, spec().no_exec) == ("/", False, False)
    strict = spec(options=["ro, noexec", "noatime"])
    assert (strict.read_only, strict.no_exec) == (True, True)
    assert pod_uid(TARGET) == UID


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"attributes": {"path": ""}}, "the root is /"),
        ({"attributes": {"path": "/../etc"}}, "leads out of the store's root"),
        ({"attributes": {"path": "crail:///a"}}, "pass the path alone"),
        ({"attributes": {"path": "/a\0"}}, "NUL"),
        ({"attributes": {"path": "/" + "a" * 5000}}, "too long"),
        ({"attributes": {"subPath": "/a"}}, "takes only path, not 'subPath'"),
        ({"attributes": {"readOnly": "true"}}, "readOnly goes beside them"),
        ({"attributes": {"csi.storage.k8s.io/pod.namespace": "a\nb"}}, "podInfoOnMount"),
        ({"options": ["ro,suid"]}, "not 'suid'"),
        ({"secret": {"CRAIL_TOKEN": " \n"}}, "has no CRAIL_TOKEN"),
        ({"secret": {"CRAIL_TOKEN": "the-secret\0"}}, "not plain text"),
        ({"secret": {"CRAIL_TOKEN": "the-secret" * 10_000}}, "too long"),
        ({"secret": {"CRAIL_URL": "unix:///the-secret.sock"}}, "not a cluster's URL"),
        ({"secret": {"CRAIL_URL": "crail://the-secret@host"}}, "not a cluster's URL"),
    ],
)
def test_a_mistake_is_named_without_quoting_the_secret(given, message):
    with pytest.raises(ValueError, match=message) as raised:
        spec(**given)
    assert "the-secret" not in str(raised.value)


def test_a_volume_needs_a_secret():
    with pytest.raises(ValueError, match="nodePublishSecretRef"):
        parse(TARGET, POD, {})


def test_a_saved_spec_has_no_token_and_that_of_this_version_stays_readable():
    assert "the-secret" not in spec().model_dump_json() + repr(spec())
    saved = (
        f'{{"target": "{TARGET}", "namespace": "team", "pod": "job", "path": "/",'
        ' "url": "crail://demo-namenode:9060", "read_only": false, "no_exec": false}'
    )
    assert VolumeSpec.model_validate_json(saved).model_dump() == spec().model_dump()


def test_random_text_is_refused_or_comes_out_clean():
    pieces = [*"/.-,:@= \n\r\0aé[]\ufeff\u2028", "..", "crail://", "tls=off", "accept=b", "9060"]
    rng, accepted = random.Random(1), 0
    for _ in range(3000):
        key = rng.choice(["path", *SECRET])
        given = {key: "".join(rng.choices(pieces, k=rng.randrange(6)))}
        try:
            found = spec(given) if key == "path" else spec(secret=given)
        except ValueError:
            continue
        accepted += 1
        assert found.path == normalize(found.path)
        assert "\0" not in found.path + found.url
        assert "/" not in found.url.removeprefix("crail://")
        assert parse_token_file(found.token) == TokenSettings(found.token)
    assert accepted > 500
