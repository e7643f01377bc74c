"""Follows the Dockerfile with no engine: each stage is a folder, and each command a chroot."""

import hashlib
import shlex
import shutil
import ssl
import subprocess
from functools import cache

from tests.deploy.image import dockerfile
from tests.service.harness import ROOT

FOLDER = ROOT / "build/image"


def _run(*command):
    subprocess.run(command, check=True)


def _entering(root, config, mounts, environment):
    """The start of a command that runs as process 1 in `root`. Its mounts end with it."""
    mounts = [*mounts, ("-t", "proc", "proc", root / "proc"), ("-rB", "/sys", root / "sys")]
    script = "".join(f"mount {shlex.join(map(str, mount))} && " for mount in mounts) + 'exec "$@"'
    variables = [f"{name}={value}" for name, value in (config.environment | environment).items()]
    return [
        *("unshare", "--mount", "--pid", "--kill-child", "sh", "-c", script, "sh"),
        *("chroot", f"--userspec={config.user}", str(root)),
        *("env", "--ignore-environment", f"--chdir={config.workdir}", *variables),
    ]


def container(target, volume, **environment):
    """As `docker run --read-only -v volume:/data -e ...`, but on the host's network."""
    root, config = built(target), dockerfile.config(target)
    mounts = [("-rB", root, root), ("-B", volume, f"{root}{config.volume}")]
    return _entering(root, config, mounts, environment)


def _build_step(root, config, arguments, script):
    # The host lends its name servers and the authorities that it trusts, as an engine's would.
    trusted = "/run/trusted.pem"
    lent = {name: name for name in ("/etc/hosts", "/etc/resolv.conf")}
    lent[trusted] = ssl.get_default_verify_paths().cafile
    for name in lent:
        (root / name[1:]).touch()
    mounts = [("-rB", source, root / name[1:]) for name, source in lent.items()]
    _run(*_entering(root, config, mounts, {**arguments, "PIP_CERT": trusted}), "sh", "-c", script)


def _copy(root, config, words):
    *sources, target = words
    target = root / config.workdir[1:] / target if target[0] != "/" else root / target[1:]
    if stage := _source_stage(words):
        (source,) = sources[1:]
        _run("cp", "--archive", "--no-target-directory", f"{built(stage)}{source}", target)
        return
    for path in _from_context(words):
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, target / path)


def _source_stage(words):
    return words[0].removeprefix("--from=") if words[0].startswith("--from=") else None


def _from_context(words):
    return [path for path in dockerfile.context() if {".", str(path)} & {*words[:-1]}]


@cache
def _key(name):
    """Changes with all that the stage is made from."""
    if not (stage := dockerfile.stages().get(name)):
        return name
    digest = hashlib.sha256(f"{_key(stage.parent)} {stage.steps}".encode())
    for words in (rest.split() for verb, rest in stage.steps if verb == "COPY"):
        if source := _source_stage(words):
            digest.update(_key(source).encode())
        else:
            for path in _from_context(words):
                digest.update(bytes(path) + (ROOT / path).read_bytes())
    return digest.hexdigest()


def built(name):
    """The root of a stage, or of the Debian image that the first one starts from."""
    root = FOLDER / name.partition(":")[0]
    stamp = root.with_suffix(".key")
    if stamp.exists() and stamp.read_text() == _key(name):
        return root
    stamp.unlink(missing_ok=True)
    shutil.rmtree(root, ignore_errors=True)
    FOLDER.mkdir(parents=True, exist_ok=True)
    if name in dockerfile.stages():
        _follow(name, root)
    else:
        _bootstrap(name.removeprefix("debian:").partition("-")[0], root)
    stamp.write_text(_key(name))
    return root


def _bootstrap(release, root):
    _run("unshare", "--mount", "debootstrap", "--variant=minbase", release, root)
    _run("chroot", root, "apt-get", "clean")


def _follow(name, root):
    stage, config, arguments = dockerfile.stages()[name], dockerfile.inherited(name), {}
    _run("cp", "--archive", built(stage.parent), root)
    for verb, rest in stage.steps:
        print(f"[{name}] {verb} {rest}", flush=True)
        config.apply(verb, rest)
        match verb:
            case "ARG":
                arguments |= dockerfile.assignments(rest)
            case "WORKDIR":
                (root / rest[1:]).mkdir(exist_ok=True)
            case "COPY":
                _copy(root, config, rest.split())
            case "RUN":
                _build_step(root, config, arguments, rest)
