"""Directories under write-back, for the tests that share a cluster."""

from tests.waiting import until


class Place:
    """A backed directory with its bucket. `place / "name"` is a path in it."""

    def __init__(self, cluster, bucket, environment=None, **options):
        self.cluster, self.bucket, self.path = cluster, bucket, f"/{bucket.name}"
        self.fs = cluster.connect()
        self._environment = environment or bucket.environment
        self._options = {"write_back": True, **options}
        self.servers = []
        self.server = self.add_server()

    def __truediv__(self, name):
        return f"{self.path}/{name}"

    def add_server(self, environment=None):
        arguments = self.path, self.bucket.url, environment or self._environment
        self.servers.append(self.cluster.add_backing(*arguments, **self._options))
        return self.servers[-1]

    @property
    def status(self):
        return self.server.status

    def given(self, objects):
        """Puts objects into the bucket, and waits until they show as absent files."""
        self.bucket.put_all(objects)
        until(lambda: all(self.fs.stat_many(self / key for key in objects)))

    def objects(self, prefix=""):
        keys, get = self.bucket.keys(), self.bucket.get
        return {key.removeprefix(prefix): get(key) for key in keys if key.startswith(prefix)}

    def persisted(self, name=""):
        """The objects beneath a directory, once the bucket has all changes."""
        self.fs.persist(self.path)
        return self.objects(name and f"{name}/")

    def stop(self):
        for server in self.servers:
            if server.running:
                server.kill()
        until(lambda: not (self.status and self.status.servers))
