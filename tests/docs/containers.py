"""Checks a page's Docker and Kubernetes commands as far as that needs no engine and no cluster."""

import argparse

import yaml

from fuseline_service.settings import Settings
from tests.deploy.image import dockerfile
from tests.deploy.programs import output
from tests.service.command_line import spawned, succeeded

VARIABLES = {f"FUSELINE_{name.upper()}" for name in Settings.model_fields}


def _parse(arguments, *positional, flags):
    """Any flag that is not listed is an error. Each may be repeated."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in flags.split():
        parser.add_argument(flag, action="append", default=[])
    for name in positional:
        parser.add_argument(name)
    parser.add_argument("rest", nargs=argparse.REMAINDER)
    return parser.parse_args(arguments)


class Containers:
    """Remembers the images, Secrets and releases that earlier commands would have made."""

    def __init__(self, folder):
        self._folder = folder
        self._images, self._secrets, self._releases = set(), {}, {}

    def docker(self, verb, *arguments):
        {"build": self._build, "run": self._run, "compose": self._compose}[verb](arguments)

    def _build(self, arguments):
        given = _parse(arguments, "context", flags="-t --target")
        assert (self._folder / given.context / "Dockerfile").is_file()
        assert set(given.target) <= dockerfile.stages().keys()
        self._images.update(given.t)

    def _run(self, arguments):
        given = _parse(arguments, "image", flags="--gpus -p -v -e")
        steps = dockerfile.stages()["service"].steps
        exposed = {port for verb, rest in steps if verb == "EXPOSE" for port in rest.split()}
        assert given.image in self._images
        assert {ports.split(":")[-1] for ports in given.p} <= exposed
        assert all(("VOLUME", mount.split(":")[1]) in steps for mount in given.v)
        assert {assignment.split("=")[0] for assignment in given.e} <= VARIABLES
        if given.rest:
            succeeded(spawned(*given.rest, "--help"))

    def _compose(self, arguments):
        assert arguments[-1] == "up"
        merged = output("docker-compose", *arguments[:-1], "config", cwd=self._folder)
        assert yaml.safe_load(merged)["services"].keys() == {"fuseline", "prometheus", "grafana"}

    def kubectl(self, *arguments):
        *verb, name, literal = arguments
        flag, key, value = literal.split("=", 2)
        assert (verb, flag) == (["create", "secret", "generic"], "--from-literal") and value
        self._secrets[name] = key

    def helm(self, verb, release, chart, *flags):
        if verb != "install":
            assert (verb, flags[0]) == ("upgrade", "--reuse-values")
            flags = (*self._releases[release], *flags[1:])
        self._releases[release] = flags
        rendered = output("helm", "template", release, chart, *flags, cwd=self._folder)
        (deployment,) = (
            item for item in yaml.safe_load_all(rendered) if item and item["kind"] == "Deployment"
        )
        (container,) = deployment["spec"]["template"]["spec"]["containers"]
        variables = {variable["name"]: variable for variable in container["env"]}
        secret = variables["FUSELINE_ADMIN_KEY"]["valueFrom"]["secretKeyRef"]
        assert self._secrets[secret["name"]] == secret["key"]
