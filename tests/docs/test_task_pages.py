"""Runs the task pages as they stand. Some download from Hugging Face."""

import re

import pytest
import yaml

from tests.deploy.programs import DEPLOY
from tests.docs.containers import VARIABLES
from tests.docs.pages import README, TASK_PAGES, steps
from tests.docs.reader import Reader
from tests.service.harness import ROOT

EXPORTING = [page for page in TASK_PAGES if any("optimum-cli" in s.code for s in steps(page))]
DEPLOYING = ROOT / "docs/deploying.md"


def follow(page, scratch, *, real_exports):
    assert steps(page), "a task page has commands"
    with Reader(scratch, real_exports=real_exports) as reader:
        for step in steps(page):
            reader.follow(step)


@pytest.mark.slow
@pytest.mark.parametrize("page", TASK_PAGES, ids=lambda page: page.stem)
def test_a_page_gives_the_results_that_it_shows(page, tmp_path):
    follow(page, tmp_path, real_exports=False)


@pytest.mark.exhaustive
@pytest.mark.parametrize("page", EXPORTING, ids=lambda page: page.stem)
def test_a_page_gives_them_with_real_exports(page, tmp_path):
    follow(page, tmp_path, real_exports=True)


def test_the_readme_starts_as_the_embeddings_page_does():
    page = "".join(step.code for step in steps(ROOT / "docs/embeddings.md")).splitlines()
    start = [line for step in steps(README) for line in step.code.splitlines()]
    shared = [line for line in start if line.startswith(("fuseline serve", "client = "))]
    assert len(shared) == 2 and set(shared) <= set(page)


def test_the_variables_and_files_that_the_deploying_page_names_exist():
    text = DEPLOYING.read_text()
    variables, files = re.findall(r"FUSELINE_\w+", text), re.findall(r"deploy/[\w./]+\w", text)
    assert variables and set(variables) <= VARIABLES
    assert files and [name for name in files if not (ROOT / name).exists()] == []


def test_the_chart_has_the_values_that_the_deploying_page_names():
    table = re.search(r"^\| value \|.*?\n\n", DEPLOYING.read_text(), re.DOTALL | re.MULTILINE)[0]
    names = re.findall(r"`([\w.]+)`", "".join(re.findall(r"^\|[^|]*", table, re.MULTILINE)))
    values = yaml.safe_load((DEPLOY / "helm/fuseline/values.yaml").read_text())
    groups = {key: group for key, group in values.items() if isinstance(group, dict)}
    known = {*values, *(f"{key}.{name}" for key, group in groups.items() for name in group)}
    assert names and set(names) <= known


def test_compose_publishes_the_addresses_that_the_deploying_page_names():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"].values()
    published = {ports.rpartition(":")[0] for service in services for ports in service["ports"]}
    assert set(re.findall(r"127\.0\.0\.1:\d+", DEPLOYING.read_text())) == published
