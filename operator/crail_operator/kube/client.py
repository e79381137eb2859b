"""Calls to the API server, in plain JSON."""

import json
from collections.abc import Iterator
from typing import Any

import urllib3
from kubernetes import client, config, dynamic

from crail_operator.api.names import OPERATOR, Kind, Manifest
from crail_operator.api.objects import Ref

_PAGE = 500
_TIMEOUT = (5, 30)  # To connect, and to read.
# Without this, the API server would silently drop a field that it does not know, such as a misspelt
# one of a podTemplate, or one of a status whose CRD is out of date.
_STRICT = ("fieldValidation", "Strict")


class KubeError(OSError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Kube:
    def __init__(self, timeout: tuple[float, float] = _TIMEOUT) -> None:
        """Uses the pod's service account, or outside a pod the kubeconfig."""
        self._timeout = timeout
        configuration = client.Configuration()
        try:
            config.load_incluster_config(configuration)
        except config.ConfigException:
            try:
                config.load_kube_config(client_configuration=configuration)
            except config.ConfigException as error:
                raise KubeError(f"not in a pod, and no kubeconfig is usable: {error}") from None
        configuration.retries = 1
        api = client.ApiClient(configuration)
        api.user_agent = OPERATOR
        # Every kind is known beforehand, so nothing needs discovering.
        self._api = dynamic.DynamicClient(api, discoverer=lambda *_: None)

    def get(self, ref: Ref) -> Manifest | None:
        try:
            return self._call("get", ref)
        except KubeError as error:
            if error.status == 404:
                return None
            raise

    def pages(self, kind: Kind, namespace: str = "") -> Iterator[tuple[int, list[Manifest]]]:
        """Every object of a kind, with the resource version at which the list was taken."""
        more = None
        while True:
            page = self._call("get", Ref(kind, namespace, ""), limit=_PAGE, _continue=more)
            items = [kind.manifest(item["metadata"]) | item for item in page["items"]]
            yield int(page["metadata"]["resourceVersion"]), items
            if not (more := page["metadata"].get("continue")):
                return

    def create(self, manifest: Manifest, dry_run: bool = False) -> Manifest:
        query = [_STRICT, ("dryRun", "All")] if dry_run else [_STRICT]
        collection = Ref.to(manifest)._replace(name="")
        return self._call("post", collection, manifest, query_params=query)

    def replace(self, manifest: Manifest) -> Manifest:
        return self._call("put", Ref.to(manifest), manifest)

    # These three name their target's uid, so they never touch a newer object of the same name.

    def patch(self, target: Manifest, changes: Manifest) -> Manifest:
        metadata = changes.get("metadata", {}) | {"uid": target["metadata"]["uid"]}
        return self._call(
            "patch",
            Ref.to(target),
            changes | {"metadata": metadata},
            content_type="application/strategic-merge-patch+json",
        )

    def set_status(self, target: Manifest, status: Manifest) -> Manifest:
        steps = [
            {"op": "test", "path": "/metadata/uid", "value": target["metadata"]["uid"]},
            {"op": "add", "path": "/status", "value": status},
        ]
        options = {"content_type": "application/json-patch+json", "query_params": [_STRICT]}
        try:
            return self._call("patch", Ref.to(target), steps, "status", **options)
        except KubeError as error:
            if "unknown field" not in str(error):
                raise
            raise KubeError(
                "its CRD is out of date: kubectl apply -f crds/", error.status
            ) from None

    def delete(self, target: Manifest, force: bool = False) -> None:
        options: Manifest = {"preconditions": {"uid": target["metadata"]["uid"]}}
        self._call("delete", Ref.to(target), options | ({"gracePeriodSeconds": 0} if force else {}))

    def _call(
        self, method: str, ref: Ref, body: object = None, part: str = "", **options: Any
    ) -> Manifest:
        root = "apis" if "/" in ref.kind.api_version else "api"
        scope = ref.namespace and f"namespaces/{ref.namespace}"
        steps = (root, ref.kind.api_version, scope, ref.kind.plural, ref.name, part)
        path = "/".join(filter(None, steps))
        try:
            response = self._api.request(
                method, path, body, serialize=False, _request_timeout=self._timeout, **options
            )
            answer: Manifest = json.loads(response.data)
        except client.ApiException as error:
            raise KubeError(_message(error), error.status or 0) from None
        except urllib3.exceptions.HTTPError as error:
            raise KubeError(f"the API server does not answer: {error}") from None
        return answer


def _message(error: Any) -> str:
    try:
        return str(json.loads(error.body)["message"])
    except (TypeError, ValueError, KeyError):
        return f"{error.status} {error.reason}"
