"""Reads the Dockerfile and .dockerignore, as far as ours use their syntax."""

import json
import shlex
from dataclasses import dataclass, field
from fnmatch import fnmatch
from string import Template

from tests.service.harness import ROOT

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass
class Stage:
    parent: str
    steps: list[tuple[str, str]] = field(default_factory=list)


@dataclass
class Config:
    """What an image records beside its files."""

    environment: dict[str, str] = field(default_factory=lambda: {"PATH": DEFAULT_PATH})
    user: str = "0:0"
    workdir: str = "/"
    volume: str | None = None
    port: int | None = None
    grpc_port: int | None = None
    entrypoint: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)
    healthcheck: list[str] = field(default_factory=list)

    def apply(self, verb, rest):
        match verb:
            case "ENV":
                self.environment |= assignments(Template(rest).substitute(self.environment))
            case "USER":
                self.user = rest
            case "WORKDIR":
                self.workdir = rest
            case "VOLUME":
                self.volume = rest
            case "EXPOSE":
                self.port, self.grpc_port = map(int, rest.split())
            case "ENTRYPOINT":
                self.entrypoint = json.loads(rest)
            case "CMD":
                self.command = json.loads(rest)
            case "HEALTHCHECK":
                self.healthcheck = json.loads(rest.partition("CMD ")[2])
            case _:
                assert verb in ("ARG", "COPY", "RUN"), f"{verb} is not read yet"


def assignments(text):
    return dict(word.split("=", 1) for word in shlex.split(text))


def stages():
    """By name, in the file's order."""
    lines = (ROOT / "Dockerfile").read_text().splitlines()
    text = "\n".join(line for line in lines if line and not line.startswith("#"))
    found = {}
    for line in text.replace("\\\n", "").splitlines():
        verb, rest = line.split(maxsplit=1)
        if verb == "FROM":
            parent, name = rest.split(" AS ")
            found[name] = stage = Stage(parent)
        else:
            stage.steps.append((verb, rest))
    return found


def inherited(name):
    """The configuration that a stage starts with."""
    parent = stages()[name].parent
    return config(parent) if parent in stages() else Config()


def config(name):
    result = inherited(name)
    for step in stages()[name].steps:
        result.apply(*step)
    return result


def context():
    """The files that .dockerignore lets through, relative to the repository."""
    everything, *rules = (ROOT / ".dockerignore").read_text().split()
    assert everything == "*"
    kept = [ROOT / rule[1:] for rule in rules if rule.startswith("!")]
    dropped = [rule.removeprefix("**/") for rule in rules if not rule.startswith("!")]
    files = [path for top in kept for path in (top, *top.rglob("*")) if path.is_file()]
    return [
        path
        for path in sorted(file.relative_to(ROOT) for file in files)
        if not any(fnmatch(part, rule) for part in path.parts for rule in dropped)
    ]
